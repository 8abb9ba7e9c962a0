// Requests, all relative to the page, so that it works wherever it is mounted.

/** The API said no. Any other error means that it did not answer. */
export class Refusal extends Error {}

export async function request(path, { query = {}, body, seconds = 5 } = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const options = { cache: "no-store", signal: AbortSignal.timeout(seconds * 1000) };
  if (body) Object.assign(options, { method: "POST", body: JSON.stringify(body), headers: { "content-type": "application/json" } });
  let response, value;
  try {
    response = await fetch(parameters.size ? `${path}?${parameters}` : path, options);
    value = await response.json();
  } catch (error) {
    if (error.name === "TimeoutError") throw new Error(`no reply within ${seconds} s`);
    throw new Error(response ? `HTTP ${response.status}, not from the daemon` : "the connection failed");
  }
  if (!response.ok) throw new Refusal(value?.message ?? `HTTP ${response.status}`);
  return value;
}
