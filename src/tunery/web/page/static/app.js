// Shows the page that the address names, keeps it current, and says so when the server can't be had.
import { disposeCharts, redrawCharts } from "./chart.js";
import { fill, h, notice } from "./dom.js";
import { sentence } from "./format.js";
import { currentRoute, go } from "./route.js";
import { themeSwitch } from "./theme.js";
import { sweepPage } from "./views/sweep.js";

const PAUSE = 1000;

/** A page has an `element`, `refresh()`, which asks the server, and `show()`. */
export function start(server) {
  const crumb = h("a.crumb", { href: "#", hidden: true }, "All sweeps");
  const banner = h("p.banner", { role: "alert" });
  const main = h("main", h("p.empty.loading", "Reading the sweep…"));
  const bar = h("header.bar", h("span.brand", "Tunery"), crumb, themeSwitch(redrawCharts));
  document.body.append(bar, banner, main);

  let page, pageKey, names, timer;
  let turn = 0;

  async function refresh() {
    clearTimeout(timer);
    const [mine, began] = [++turn, performance.now()];
    try {
      if (!document.hidden || !page) await refreshPage(() => mine === turn);
      fill(banner);
    } catch (error) {
      if (error.status === undefined) reportError(error);
      else if (error.status === 401) return askForToken();
      else if (mine === turn) complain(error);
    }
    // A slow answer means a busy machine, which may be running the trials too.
    const pause = Math.min(10 * PAUSE, Math.max(PAUSE, 2 * (performance.now() - began)));
    if (mine === turn && !server.isReport) timer = setTimeout(refresh, pause);
  }

  async function refreshPage(isCurrent) {
    const { sweep } = currentRoute();
    if (!names || !(sweep || page?.isSweep)) names = await server.names();
    if (!isCurrent()) return;
    const named = server.isReport && !names.includes(sweep) ? undefined : sweep;
    const name = named ?? (names.length === 1 ? names[0] : undefined);
    if (!page || pageKey !== name) {
      const list = name === undefined && (await import("./views/sweep-list.js"));
      if (!isCurrent()) return;
      [page, pageKey] = [list ? list.sweepList(server) : sweepPage(server.open(name), refresh), name];
    }
    crumb.hidden = name === undefined || names.length === 1 && names[0] === name;
    await page.refresh(names);
    if (!isCurrent()) return;
    if (!page.element.isConnected) main.replaceChildren(page.element);
    show();
  }

  function show() {
    page.show();
    disposeCharts();
  }

  function complain(error) {
    const isGone = error.status === 0;
    const advice = isGone ? "Start tunery dashboard again, and open the link that it prints." : "The page keeps trying.";
    if (page?.element.isConnected) fill(banner, `${sentence(error.message)} What you see may be out of date. ${advice}`);
    else main.replaceChildren(notice(isGone ? "The server has gone" : "This sweep can’t be shown", h("p", sentence(error.message))));
  }

  function askForToken() {
    page = names = undefined;
    fill(banner);
    const input = h("input", { type: "password", "aria-label": "Token", placeholder: "Token", required: true, autocomplete: "off" });
    const onsubmit = (event) => {
      event.preventDefault();
      server.useToken(input.value.trim());
      refresh();
    };
    const help = h("p", "Open the link that ", h("code", "tunery dashboard"), " printed, or paste its token here. This browser then stays signed in for as long as the token is the same.");
    main.replaceChildren(notice("The token is missing or wrong", help, h("form.inline", { onsubmit }, input, h("button.primary", "Open"))));
    input.focus();
  }

  let shownSweep = currentRoute().sweep;
  addEventListener("hashchange", () => {
    const isSame = currentRoute().sweep === shownSweep;
    shownSweep = currentRoute().sweep;
    if (isSame && page?.element.isConnected) show();
    else refresh();
  });
  server.onSignInElsewhere?.(refresh);
  document.addEventListener("visibilitychange", () => document.hidden || server.isReport || !page || refresh());
  document.addEventListener("click", (event) => {
    const trial = event.target.closest("[data-trial]")?.dataset.trial;
    if (!trial || event.target.closest("button, label, input")) return;
    if (event.ctrlKey || event.metaKey || event.shiftKey || !getSelection().isCollapsed && !event.target.closest("a")) return;
    event.preventDefault();
    go({ trial });
  });
  refresh();
}
