// HTTP requests to the service. The API key is stored for this tab only.

export const setApiKey = (key) => sessionStorage.setItem("key", key);

async function sendRequest(method, route, body) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(`v1/${route}`, { method, headers, body }).catch(() => {
    throw Object.assign(new Error("The server is unreachable."), { isRetryable: true });
  });
  if (response.ok) return response;
  if (response.status === 401) sessionStorage.removeItem("key");
  const problem = await response.json().catch(() => ({ detail: `The server responded with status ${response.status}.` }));
  const needsKey = [401, 403].includes(response.status);
  const required = route.startsWith("admin") ? "the admin token or an admin key" : "a valid API key";
  const isRetryable = [429, 502, 503].includes(response.status);
  throw Object.assign(new Error(needsKey ? `This requires ${required}.` : problem.detail), { needsKey, isRetryable });
}

export async function requestJson(method, route, body) {
  const response = await sendRequest(method, route, body);
  return response.status === 204 ? null : response.json();
}

export function toFormData(fields) {
  const data = new FormData();
  for (const [name, value] of Object.entries(fields)) if (value) data.append(name, value);
  return data;
}

// A plain link cannot send the Authorization header.
export async function downloadFile(name, route, body) {
  const response = await sendRequest(body ? "POST" : "GET", route, body);
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return response;
}
