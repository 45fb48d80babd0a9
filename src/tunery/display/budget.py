"""What is spent of the budget and what is left, in words and as JSON."""

from tunery.core.ledger import Ledger
from tunery.core.spending import Balance, balances
from tunery.model.spec import amount_of
from tunery.model.values import Json


def balances_of(ledger: Ledger, now: float) -> list[Balance]:
    return balances(ledger.spec.budget, ledger.spending, max(now, ledger.time))


def is_used_up(ledger: Ledger) -> bool:
    return any(not each.left for each in balances_of(ledger, ledger.time))


def budget_lines(ledger: Ledger, now: float) -> list[str]:
    """Return a line such as "Budget: 12.5 of 30 trainings spent, 17.5 left", if there is one."""
    parts = [
        f"{_figure(each.spent)} of {amount_of(each.unit, each.limit)} spent, "
        f"{_figure(each.left) if each.left else 'none'} left"
        for each in balances_of(ledger, now)
    ]
    return [f"Budget: {'; '.join(parts)}"] if parts else []


def budget_as_json(ledger: Ledger, now: float) -> dict[str, Json] | None:
    return {
        each.unit: {"limit": each.limit, "spent": round(each.spent, 9), "left": round(each.left, 9)}
        for each in balances_of(ledger, now)
    } or None


def _figure(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"
