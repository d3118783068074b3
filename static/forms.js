// Submits forms with fetch, which can add the session's token. A form that the server refuses keeps its values.

import { holdPolls, refresh, showInPlace } from "./live.js";
import { confirmed, toast, toastOnNextPage } from "./messages.js";
import { SIGN_IN, forgetToken, keepToken, request } from "./session.js";

const TYPING_MS = 200;

function showError(form, message) {
  const place = form.querySelector("[data-error]");
  if (place?.parentElement.checkVisibility()) Object.assign(place, { textContent: message, hidden: !message });
  else if (message) toast(message, { bad: true });
}

/** Shows a new key, which the server cannot show again, until its dialog is closed. */
function reveal(text) {
  const dialog = document.getElementById("revealed");
  const field = dialog.querySelector("input");
  field.value = text;
  dialog.addEventListener("close", () => (field.value = ""), { once: true });
  dialog.showModal();
  field.select();
}

/** Acts on the server's reply to a form. Returns true if the browser is going to another page. */
function follow(form, reply) {
  if (reply.token) keepToken(reply.token);
  if (reply.location === SIGN_IN) forgetToken();
  if (reply.download) location.assign(reply.download);
  if (reply.location) {
    toastOnNextPage(reply.message ?? "");
    location.assign(reply.location);
    return true;
  }
  form.closest("dialog")?.close();
  form.reset();
  if (reply.message) toast(reply.message);
  if (reply.reveal) reveal(reply.reveal);
  return false;
}

/** `text` is a question, and then its consequences. */
function ask(text, verb) {
  const end = text.lastIndexOf("? ") + 1;
  return confirmed(text.slice(0, end), text.slice(end), verb);
}

async function post(form, button) {
  // Read the button first, since a poll may change it while the confirmation dialog is open.
  const url = button.getAttribute("formaction") ?? form.getAttribute("action") ?? location.href;
  const body = new URLSearchParams(new FormData(form, button));
  const { confirm, verb = button.ariaLabel ?? button.textContent.trim() } = button.dataset;
  if (button.ariaBusy || (confirm && !(await ask(confirm, verb)))) return;
  const release = holdPolls();
  button.ariaBusy = "true";
  showError(form, "");
  try {
    if (follow(form, JSON.parse(await request(url, { method: "POST", body })))) return;
  } catch (error) {
    showError(form, error.message);
    if (error.status && form.hasAttribute("data-always-resets")) form.reset();
  }
  if (document.getElementById("main")) await refresh();
  button.ariaBusy = null;
  release();
}

function filter(form) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  showInPlace(query.size ? `?${query}` : location.pathname);
}

document.addEventListener("submit", (event) => {
  if (event.target.getAttribute("method") === "post") {
    event.preventDefault();
    post(event.target, event.submitter);
  } else if (event.target.hasAttribute("data-filters")) {
    event.preventDefault();
    filter(event.target);
  }
});

let typing;
document.addEventListener("input", ({ target }) => {
  const form = target.closest("[data-filters]");
  if (!form) return;
  clearTimeout(typing);
  typing = setTimeout(() => filter(form), target.matches("select") ? 0 : TYPING_MS);
});

// The first click of a double click can turn Pause into Resume, so the second must not submit.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")?.form?.getAttribute("method") === "post") event.preventDefault();
});

document.addEventListener("click", ({ target }) => {
  target.closest("[data-closes]")?.closest("dialog").close();
  const opener = target.closest("[data-opens]");
  if (!opener) return;
  // data-opens names the dialog. The button's other data-* values fill the dialog's hidden fields.
  const { opens, ...values } = opener.dataset;
  const dialog = document.getElementById(opens);
  for (const [name, value] of Object.entries(values)) dialog.querySelector(`[name=${name}]`).value = value;
  dialog.querySelector("[data-error]").hidden = true;
  dialog.showModal();
});
