// Progressive enhancement: every page works without scripts.

import { fetchDocument, getById, pollForever, refreshPage } from "./page.js";

const PAGE_SIZE = 25;

let isSubmitting = false; // a review was submitted, and its response will replace the page

const disableButtons = (parent) => parent.querySelectorAll("button").forEach((button) => (button.disabled = true));

async function refreshOperation() {
  const { revision, url } = getById("operation").dataset;
  const latest = !isSubmitting && (await refreshPage(url));
  if (!latest || isSubmitting || latest.getElementById("operation").dataset.revision === revision) return;
  if (!document.querySelector(".review-actions button")) return location.replace(url);
  disableButtons(document.querySelector(".review-actions"));
  getById("changed").hidden = false;
}

// The server scans one window of the ledger per request. Fetch more until the page is full or the ledger ends.
async function continueSearch() {
  let nextLink;
  while ((nextLink = document.querySelector("[data-partial]")) && getById("results").querySelectorAll("tbody tr").length < PAGE_SIZE) {
    nextLink.textContent = "Searching…";
    const nextPage = await fetchDocument(nextLink.href).catch(() => null);
    if (!nextPage) {
      nextLink.textContent = "Search further";
      return;
    }
    const rows = getById("results").querySelector("tbody");
    if (rows.children.length) rows.append(...nextPage.querySelectorAll("#results tbody tr"));
    else getById("results").replaceWith(nextPage.getElementById("results"));
    if (!new URLSearchParams(location.search).has("at")) nextPage.querySelector("[data-first-page]")?.remove();
    getById("pager").replaceWith(nextPage.getElementById("pager"));
  }
}

addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

// Opening a disclosure focuses its first field, closes its siblings and disables the adjacent forms. Escape closes it.
document.addEventListener("toggle", ({ target }) => {
  const { parentElement: actions } = target;
  for (const form of actions.querySelectorAll(":scope > form")) form.inert = Boolean(actions.querySelector("[open]"));
  if (!target.open) return;
  for (const disclosure of actions.querySelectorAll("details")) disclosure.open = disclosure === target;
  target.querySelector(".field :is(input, textarea)")?.focus();
}, true);
document.addEventListener("keydown", ({ key, target }) => {
  const disclosure = key === "Escape" && target.closest("details[open]");
  if (!disclosure) return;
  disclosure.querySelector("summary").focus(); // first, so that the field commits its edit while it is still rendered
  disclosure.open = false;
});

if (getById("operation")) {
  document.querySelector(".review-actions")?.addEventListener("submit", ({ currentTarget }) => {
    isSubmitting = true;
    disableButtons(currentTarget);
  });
  if (location.hash === "#edit") document.querySelector(".editor")?.setAttribute("open", "");
  pollForever(refreshOperation);
} else if (getById("results")) {
  continueSearch();
}
