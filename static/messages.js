// Toast messages and the confirmation dialog.

const CARRIED = "aenvd.message";
const TOAST_MS = 5000;

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Shows a toast. With `stays` it has no timeout, and remains until the caller or its close button removes it. */
export function toast(text, { bad = false, stays = bad } = {}) {
  const box = element("div", bad ? "toast bad" : "toast");
  const dismiss = element("button", "quiet icon-only", "×");
  dismiss.ariaLabel = "Dismiss";
  dismiss.addEventListener("click", () => box.remove());
  box.append(element("p", "", text), dismiss);
  document.getElementById("toasts").append(box);
  if (!stays) setTimeout(() => box.remove(), TOAST_MS);
  return box;
}

export const toastOnNextPage = (text) => sessionStorage.setItem(CARRIED, text);

export function showCarriedToast() {
  const text = sessionStorage.getItem(CARRIED);
  sessionStorage.removeItem(CARRIED);
  if (text) toast(text);
}

/** Resolves to whether the user confirms. */
export function confirmed(question, consequences, verb) {
  const dialog = document.getElementById("confirm");
  dialog.querySelector("h2").textContent = question;
  dialog.querySelector("p").textContent = consequences;
  dialog.querySelector("[value=yes]").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
