// What the scripts of all pages share: fetching a page, and polling one.

const POLL_INTERVAL_MS = 3000;
const FETCH_TIMEOUT_MS = 20000;

export const getById = (id) => document.getElementById(id);
export const parseResponse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

const hasTypedText = () =>
  [...document.querySelectorAll(".review-actions :is(input, textarea)")].some((field) => field.value !== field.defaultValue);

export async function fetchDocument(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
  if (response.status === 401 && !hasTypedText()) location.assign(getById("operation")?.dataset.url ?? "/");
  if (!response.ok) throw new Error(`${response.status}`);
  return parseResponse(response);
}

// Replaces the children of `element`, unless that would change the page's height and so move a button.
export function updateInPlace(element, replacement) {
  if (replacement.isEqualNode(element)) return;
  const getHeight = () => getById("main").getBoundingClientRect().height;
  const [height, previous] = [getHeight(), [...element.childNodes]];
  element.replaceChildren(...replacement.childNodes);
  if (getHeight() !== height) element.replaceChildren(...previous);
}

// Fetches `url` and updates the page's live elements. Returns the fetched document, or null after a failure.
export async function refreshPage(url) {
  const latest = await fetchDocument(url).catch(() => null);
  getById("offline").hidden = Boolean(latest);
  for (const element of latest ? document.querySelectorAll("[data-live]") : []) {
    updateInPlace(element, latest.getElementById(element.id));
  }
  return latest;
}

export async function pollForever(poll) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    await poll();
  }
}
