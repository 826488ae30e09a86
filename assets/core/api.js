// Requests to the server's JSON API.

import { encodeQuery, getSourceParams } from "./route.js";

/** Requests `api/<endpoint>` with the query `params`. It rejects with an Error whose message is meant for the user. */
export async function fetchJson(endpoint, params = getSourceParams(), init = {}) {
  let response;
  try {
    response = await fetch(`api/${endpoint}?${encodeQuery(params)}`, init);
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error("The server does not answer. Is stagescope still running?", { cause: error });
  }
  if (response.ok) return response.json();
  if (response.status === 403) {
    throw new Error("Access denied. Open the address that stagescope printed, with its token.");
  }
  if (response.status === 422) throw new Error((await response.json()).error);
  throw new Error("stagescope failed. Its terminal has the details.");
}

/** `fetchJson` with the POST method. */
export function postRequest(endpoint, params = getSourceParams(), init = {}) {
  return fetchJson(endpoint, params, { ...init, method: "POST" });
}
