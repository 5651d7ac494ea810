// Loads and caches the JSON of the views, and sends edits. In a report, the JSON is embedded.

const REQUEST_TIMEOUT_MS = 15_000;
const EDIT_TIMEOUT_MS = 90_000; // An edit can wait for a rebalance.
const RETRY_INTERVAL_MS = 4000;

const resourceCache = new Map();

async function fetchJson(path, options = {}) {
  // fetch rejects a relative URL if the page's URL contains credentials, so omit them.
  const url = new URL(path, location.origin + location.pathname);
  const signal = AbortSignal.timeout(options.method ? EDIT_TIMEOUT_MS : REQUEST_TIMEOUT_MS);
  const response = await fetch(url, { cache: "no-store", signal, ...options });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error ?? `HTTP ${response.status}`);
}

/**
 * Return `{data, error}` for `path` at once, and render again when a load has finished.
 * Both fields are undefined at first. It is reloaded after `maxAgeMs`, when `version` changes, and
 * soon after an error or data for which `isComplete` returns false.
 */
function getResource(path, { maxAgeMs = Infinity, version = null, isComplete = () => true } = {}) {
  if (embeddedData) return { data: embeddedData[path] ?? null };
  if (!resourceCache.has(path)) resourceCache.set(path, { expiresAt: 0 });
  const resource = resourceCache.get(path);
  if (!resource.isLoading && (Date.now() >= resource.expiresAt || resource.version !== version)) {
    Object.assign(resource, { isLoading: true, version });
    fetchJson(path)
      .then((data) => ({ data, error: undefined }), ({ message }) => ({ error: message }))
      .then((result) => {
        const ageMs = !result.error && isComplete(result.data) ? maxAgeMs : RETRY_INTERVAL_MS;
        Object.assign(resource, result, { isLoading: false, expiresAt: Date.now() + ageMs });
        renderPage();
      });
  }
  return resource;
}

/** Post `body` as JSON, and report the progress in `viewState.edit`. */
async function submitEdit(path, body, successText) {
  const state = viewState; // It is replaced if the user opens another view meanwhile.
  state.edit = { isPending: true, text: "Saving…" };
  renderPage();
  try {
    const headers = { "Content-Type": "application/json" };
    await fetchJson(path, { method: "POST", headers, body: JSON.stringify(body) });
    state.edit = { text: successText };
  } catch (error) {
    state.edit = { isError: true, text: error.message };
  }
  renderPage();
}
