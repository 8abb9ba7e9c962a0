// Requests, all relative to the page, so that it works wherever it is mounted.

/** The API said no. Any other error means that it did not answer. */
export class Refusal extends Error {}

/** The API has a bearer token, and we did not send it. */
export class Unauthorized extends Refusal {}

const TOKEN = `token ${location.pathname}`;

/** Sends the token from now on. It is kept for this tab only. */
export const useToken = (token) => sessionStorage.setItem(TOKEN, token.trim());

export async function request(path, { query = {}, body, seconds = 5 } = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const options = { cache: "no-store", headers: {}, signal: AbortSignal.timeout(seconds * 1000) };
  if (body) Object.assign(options, { method: "POST", body: JSON.stringify(body), headers: { "content-type": "application/json" } });
  if (sessionStorage.getItem(TOKEN)) options.headers.authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  let response, value;
  try {
    response = await fetch(parameters.size ? `${path}?${parameters}` : path, options);
    value = await response.json();
  } catch (error) {
    if (error.name === "TimeoutError") throw new Error(`no reply within ${seconds} s`);
    throw new Error(response ? `HTTP ${response.status}, not from the daemon` : "the connection failed");
  }
  if (value?.error === "unauthorized") throw new Unauthorized(options.headers.authorization ? "the token is wrong" : "it needs its token");
  if (!response.ok) throw new Refusal(value?.message ?? `HTTP ${response.status}`);
  return value;
}
