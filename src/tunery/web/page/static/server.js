// Makes all of the page's requests to the server. report.js answers the same calls from a file.
import { bearer, dropRefused, onSignInElsewhere, storeKey, tabToken, takeToken, useToken } from "./credentials.js";

/** `status` is 0 where the server did not answer. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class Server {
  #early = new Map();
  #hasKey = false;
  useToken = useToken;
  onSignInElsewhere = onSignInElsewhere;

  constructor() {
    takeToken();
  }

  /** Begins the requests that the first page will make. */
  prefetch(name) {
    const early = (key, request) => {
      this.#early.set(key, request);
      request.catch(() => this.#early.delete(key));
    };
    const names = this.names();
    early("names", names);
    names.then(
      (all) => {
        const first = name ?? (all.length === 1 ? all[0] : undefined);
        if (all.includes(first)) early(`changes ${first}`, this.open(first).changes(""));
      },
      () => {},
    );
  }

  names() {
    return this.#take("names") ?? this.#json("GET", "page/sweeps");
  }

  open(sweep) {
    const send = (method, path, body, query = []) => this.#json(method, path, [["sweep", sweep], ...query], body);
    const ask = (route, given = {}) => send("POST", `page/${route}`, given);
    return {
      hasInFull: () => true,
      changes: (cursor) => this.#take(`changes ${sweep}`) ?? ask("changes", { cursor }),
      summary: () => ask("summary"),
      analysis: (name) => ask("analysis", { name }),
      timeline: (since) => ask("timeline", { since }),
      trial: (id) => ask("details", { id }),
      curves: (metric, wanted) => ask("curves", { metric, starts: wanted.map(({ id, step }) => [id, step]) }),
      filter: (where) => ask("matching", { where }),
      cells: (names, since) => ask("cells", { names, since }),
      star: (id, starred) => ask("star", { id, starred }),
      saveNote: (id, text, previous) => ask("note", { id, text, previous }),
      export: (id) => this.#export(sweep, id),
      log: (id, rank, offset) => send("GET", `api/v1/trials/${id}/log`, undefined, [["rank", rank], ["offset", offset]]),
      addTrial: (config, name) => send("POST", "api/v1/trials", { config, name }),
      stopTrial: (id) => send("POST", `api/v1/trials/${id}/stop`),
      stop: () => send("POST", "api/v1/sweep/stop"),
      update: (settings) => send("PATCH", "api/v1/sweep", settings),
    };
  }

  #take(key) {
    const request = this.#early.get(key);
    this.#early.delete(key);
    return request;
  }

  async #export(sweep, id) {
    const { headers, content } = await this.#send("POST", "page/export", [["sweep", sweep]], { id }, "blob");
    const [, name] = headers.get("Content-Disposition").match(/"(.*)"/);
    return { name, blob: content, remarks: JSON.parse(headers.get("Tunery-Remarks")) };
  }

  async #json(method, path, query = [], body) {
    return JSON.parse((await this.#send(method, path, query, body, "text")).content);
  }

  /** A `body` that is a string is JSON already. `form` says how to read the answer. */
  async #send(method, path, query, body, form) {
    const token = bearer();
    try {
      const answer = await request(token, method, path, query, body, form);
      if (!this.#hasKey && tabToken()) {
        this.#hasKey = true;
        this.#json("GET", "page/key").then(storeKey, () => {});
      }
      return answer;
    } catch (error) {
      // The next server to answer may be a new one, with another key.
      if (error.status === 0 || error.status === 401) this.#hasKey = false;
      if (error.status === 401 && dropRefused(token)) return this.#send(method, path, query, body, form);
      throw error;
    }
  }
}

async function request(token, method, path, query, body, form) {
  if (!/^[ -~]+$/.test(token)) throw new Refusal(401, "There is no token.");
  const headers = { Authorization: `Bearer ${token}` };
  if (body) headers["Content-Type"] = "application/json";
  const given = new URLSearchParams(query.filter(([, value]) => value !== undefined));
  let response, content;
  try {
    response = await fetch(`${path}?${given}`, { method, headers, body: typeof body === "object" ? JSON.stringify(body) : body });
    content = await response[response.ok ? form : "text"]();
  } catch {
    throw new Refusal(0, "The dashboard’s server does not answer.");
  }
  if (!response.ok) throw new Refusal(response.status, causeIn(content) ?? response.statusText);
  return { headers: response.headers, content };
}

function causeIn(answer) {
  try {
    return JSON.parse(answer).detail;
  } catch {
    return undefined; // A proxy may answer in the server's place.
  }
}
