// Keeps what lets this browser in.
//
// The token stays in its tab. Other tabs use a key that the server gives for the token, and that
// opens nothing but this dashboard. The key is in localStorage, which only this host and port can
// read. A cookie would also go to every other server on the machine.

const KEY = `key ${location.pathname}`;

/** Moves the token out of the address, so that it is in no bookmark or screenshot. */
export function takeToken() {
  const token = new URLSearchParams(location.search).get("token");
  if (!token) return;
  useToken(token);
  history.replaceState(null, "", location.pathname + location.hash);
}

export const useToken = (token) => sessionStorage.setItem("token", token);
export const tabToken = () => sessionStorage.getItem("token");
export const bearer = () => tabToken() ?? localStorage.getItem(KEY) ?? "";
export const storeKey = (key) => localStorage.setItem(KEY, key);

/** Drops a token that the server has refused. Returns whether there is something else to try. */
export function dropRefused(refused) {
  if (tabToken() === refused) sessionStorage.removeItem("token");
  return bearer() !== refused;
}

export const onSignInElsewhere = (listener) => addEventListener("storage", ({ key }) => key === KEY && listener());
