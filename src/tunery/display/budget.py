"""What is spent of the budget and what is left, in words and as JSON."""

from tunery.engine.spending import Balance, balances
from tunery.engine.sweep_state import SweepState
from tunery.model.spec import amount_of
from tunery.model.values import Json


def balances_of(sweep_state: SweepState, now: float) -> list[Balance]:
    return balances(sweep_state.spec.budget, sweep_state.spending, max(now, sweep_state.time))


def is_used_up(sweep_state: SweepState) -> bool:
    return any(not each.left for each in balances_of(sweep_state, sweep_state.time))


def budget_lines(sweep_state: SweepState, now: float) -> list[str]:
    """Return a line such as "Budget: 12.5 of 30 trainings spent, 17.5 left", if there is one."""
    parts = [
        f"{_figure(each.spent)} of {amount_of(each.unit, each.limit)} spent, "
        f"{_figure(each.left) if each.left else 'none'} left"
        for each in balances_of(sweep_state, now)
    ]
    return [f"Budget: {'; '.join(parts)}"] if parts else []


def budget_as_json(sweep_state: SweepState, now: float) -> dict[str, Json] | None:
    return {
        each.unit: {"limit": each.limit, "spent": round(each.spent, 9), "left": round(each.left, 9)}
        for each in balances_of(sweep_state, now)
    } or None


def _figure(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"
