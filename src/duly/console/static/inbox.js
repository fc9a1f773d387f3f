// The inbox as a queue. A card never moves and is never replaced unless the reader asks: new cards are appended, and
// one that is decided or outdated keeps its size under an overlay. A shortcut only moves the focus; Enter submits.

import { fetchDocument, getById, parseResponse, pollForever, refreshPage, updateInPlace } from "./page.js";

const CLICK_GUARD_MS = 700; // ignore a click that was aimed at what a new card has replaced
const OVERLAY_BY_STATE = { pending: "waiting", approved: "waiting", unknown: "waiting", running: "running" };
const NOT_WAITING = "This is no longer waiting.";
const NO_RESPONSE = "The console did not answer. The decision may or may not have been recorded.";

// A card's `data-overlay` says why it is covered. This is the label of the overlay's button, if it has one.
const OVERLAY_BUTTONS = { sending: "", message: "Back to it", changed: "Show it", waiting: "Show it", running: "", finished: "" };

const list = getById("cards");
let latestCards = new Map(); // by id, as the server last rendered them
let currentCard = null;
let refreshCount = 0;

const listCards = () => [...list.querySelectorAll(".card")];
const getNextPageLink = () => document.querySelector("[rel=next]");
const getOverlayButton = (card) => card.querySelector(".card-overlay button");
const needsReader = (card) =>
  card.dataset.overlay ? card.dataset.overlay === "changed" : card.querySelector("[data-key=a], [data-key=r]");

function setOverlay(card, overlay, ...content) {
  const hadFocus = card.contains(document.activeElement);
  card.dataset.overlay = overlay;
  for (const child of card.querySelectorAll(":scope > :not(.card-overlay)")) child.inert = Boolean(overlay);
  card.querySelector(".card-overlay").hidden = !overlay;
  card.querySelector("[role=status]").replaceChildren(...content);
  Object.assign(getOverlayButton(card), { textContent: OVERLAY_BUTTONS[overlay], hidden: !OVERLAY_BUTTONS[overlay] });
  if (hadFocus) card.focus({ preventScroll: true });
}

// Covers `card` with the state that `page`, its operation's page, reports.
function showOutcome(card, page, ...prefix) {
  const { revision, state } = page.getElementById("operation").dataset;
  const content = page.querySelectorAll("#feedback > span, h1 .badge, .status-summary > p");
  card.dataset.outcomeRevision = revision;
  setOverlay(card, OVERLAY_BY_STATE[state] ?? "finished", ...prefix, ...content);
}

// Scrolls all of `element` into view, so that a card can be read before its buttons are pressed.
function moveFocus(element) {
  element?.focus({ preventScroll: true });
  element?.scrollIntoView({ block: "nearest" });
}

function guardClicks(element) {
  element.classList.add("guarded");
  setTimeout(() => element.classList.remove("guarded"), CLICK_GUARD_MS);
}

async function refreshInbox() {
  const refreshNumber = ++refreshCount;
  const latest = await refreshPage(list.dataset.url);
  if (!latest || refreshNumber !== refreshCount) return; // a review or a later refresh has made it outdated
  document.title = latest.title;
  latestCards = new Map([...latest.querySelectorAll(".card")].map((card) => [card.id, card]));
  // Operation ids sort by creation time, so a card beyond the page's last may only have moved to the next page.
  const lastId = latest.querySelector("[rel=next]") && [...latestCards.keys()].at(-1);
  const updates = listCards().filter((card) => latestCards.has(card.id) || !(lastId && card.id > lastId)).map(updateCard);
  for (const card of latestCards.values()) {
    if (getById(card.id)) continue;
    list.querySelector(".empty")?.remove();
    guardClicks(list.appendChild(card.cloneNode(true)));
  }
  const pager = latest.getElementById("pager");
  if (!pager.isEqualNode(getById("pager"))) getById("pager").replaceWith(pager);
  await Promise.all(updates);
}

async function updateCard(card) {
  const latest = latestCards.get(card.id);
  const { overlay, revision, outcomeRevision } = card.dataset;
  if (overlay === "sending") return;
  if (!latest) {
    if (overlay === "finished") return;
    if (overlay !== "running") setOverlay(card, "running", NOT_WAITING);
    const page = await fetchDocument(`/operations/${card.id}`).catch(() => null);
    if (page) showOutcome(card, page, NOT_WAITING);
  } else if (latest.dataset.revision !== (outcomeRevision ?? revision) || overlay === "running") {
    if (overlay !== "changed") setOverlay(card, "changed", "This has changed.");
  } else if (!overlay) {
    const times = latest.querySelectorAll("time");
    card.querySelectorAll("time").forEach((time, index) => updateInPlace(time, times[index].cloneNode(true)));
  }
}

async function submitReview(card, form) {
  const isByKeyboard = Boolean(card.querySelector(":focus-visible"));
  const body = new URLSearchParams(new FormData(form));
  currentCard = card;
  setOverlay(card, "sending", "Sending…");
  const response = await fetch(form.action, { method: "POST", body }).catch(() => null);
  const page = response && (await parseResponse(response).catch(() => null));
  const operation = page?.getElementById("operation");
  refreshCount += 1;
  if (!operation) {
    setOverlay(card, "message", page?.querySelector(".standalone .panel > p")?.textContent.trim() || NO_RESPONSE);
  } else if (page.getElementById("feedback") && operation.dataset.revision === card.dataset.revision) {
    setOverlay(card, "message", page.querySelector("#feedback > span"));
  } else {
    const { state } = operation.dataset;
    const hasFailed = form.action.endsWith("/approve") && ["rejected", "failure", "unknown"].includes(state);
    const isUnexpected = hasFailed || page.getElementById("feedback");
    showOutcome(card, page);
    if (isByKeyboard && !isUnexpected) return moveAfterReview(card);
  }
  await refreshInbox();
}

async function moveAfterReview(card) {
  const findNext = () => listCards().slice(listCards().indexOf(card) + 1).find(needsReader);
  const refresh = refreshInbox();
  if (!findNext()) await refresh; // it may append more cards
  if (document.activeElement === card) moveFocus(findNext() ?? getNextPageLink() ?? listCards().find(needsReader));
}

function dismissOverlay(card) {
  if (card.dataset.overlay === "message") return setOverlay(card, "");
  const replacement = latestCards.get(card.id)?.cloneNode(true);
  if (!replacement) return;
  card.replaceWith(replacement);
  replacement.focus({ preventScroll: true });
  guardClicks(list);
}

function pressShortcut(key) {
  const cards = listCards();
  const step = { j: 1, k: -1 }[key];
  if (step && currentCard) return moveFocus(cards[cards.indexOf(currentCard) + step] ?? (step > 0 ? getNextPageLink() : null));
  const card = currentCard ?? cards.find(needsReader) ?? cards[0];
  if (step || !card) return moveFocus(card);
  if (card.dataset.overlay === "message") dismissOverlay(card);
  if (card.dataset.overlay) return getOverlayButton(card).focus();
  const target = card.querySelector(`[data-key=${key}]`);
  if (!target) return;
  const disclosure = target.closest("details");
  for (const each of card.querySelectorAll("details")) each.open = each === disclosure;
  for (const form of card.querySelectorAll(".review-actions > form")) form.inert = Boolean(disclosure);
  (disclosure?.querySelector(".field :is(input, textarea)") ?? target).focus();
}

list.addEventListener("focusin", ({ target }) => (currentCard = target.closest(".card")));
list.addEventListener("submit", (event) => {
  event.preventDefault();
  const card = event.target.closest(".card");
  if (!card.dataset.overlay) submitReview(card, event.target);
});
list.addEventListener("click", (event) => {
  const { target } = event;
  if (target.matches(".card-overlay button")) dismissOverlay(target.closest(".card"));
  if (!target.matches("[data-discard]")) return;
  event.preventDefault();
  target.closest(".card").focus({ preventScroll: true });
  target.closest("form").reset();
  target.closest("details").open = false;
});
document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input, textarea, select");
  if (event.key === "Enter" && event.repeat && !isTyping) return event.preventDefault();
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !/^[jkaedcryno]$/i.test(event.key)) return;
  event.preventDefault();
  pressShortcut(event.key.toLowerCase());
});

pollForever(refreshInbox);
