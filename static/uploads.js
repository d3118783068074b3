// Uploads files to the folder that the file browser shows, one at a time.
// It uses XMLHttpRequest, because fetch does not report an upload's progress.

import { refresh } from "./live.js";
import { confirmed, element, toast } from "./messages.js";
import { Refusal, TOKEN_HEADER, UNREACHABLE, request, token } from "./session.js";

const NAMES_SHOWN = 10;
const browser = () => document.querySelector("[data-upload]");
let sending = 0;

function send(url, file) {
  const note = toast(`Uploading ${file.name}`, { stays: true });
  const progress = note.firstChild.appendChild(element("progress"));
  const upload = new XMLHttpRequest();
  Object.assign(note.lastChild, { ariaLabel: "Cancel the upload", onclick: () => upload.abort() });
  return new Promise((resolve, reject) => {
    upload.upload.onprogress = ({ loaded, total }) => (progress.value = loaded / (total || 1));
    upload.onload = () => (upload.status === 204 ? resolve() : reject(new Refusal(upload.status, upload.responseText)));
    upload.onerror = () => reject(new Error(`${UNREACHABLE} Or it is a folder, which needs Upload a folder.`));
    upload.onabort = () => reject(new Error("It was cancelled."));
    upload.onloadend = () => note.remove();
    upload.open("PUT", url);
    upload.setRequestHeader(TOKEN_HEADER, token());
    upload.send(file);
  });
}

const nameOf = (file) => file.webkitRelativePath || file.name;

/** Resolves to those of `files` whose names are taken. */
async function findTaken(files, urlOf) {
  const note = toast("Looking for files that this would replace", { stays: true });
  const taken = new Set();
  try {
    for (const file of files) {
      const reply = await request(urlOf("files/exists", file)).catch((error) => {
        throw new Error(`${nameOf(file)}: ${error.message}`);
      });
      if (JSON.parse(reply)) taken.add(file);
    }
  } finally {
    note.remove();
  }
  return taken;
}

function mayReplace(taken) {
  const names = [...taken].map(nameOf);
  if (names.length === 1) return confirmed(`Replace ${names[0]}?`, "There is a file of that name already.", "Replace");
  const listed = names.slice(0, NAMES_SHOWN).join(", ");
  const more = names.length > NAMES_SHOWN ? ` and ${names.length - NAMES_SHOWN} more` : "";
  return confirmed(`Replace ${names.length} files?`, `These exist already: ${listed}${more}.`, "Replace");
}

async function sendAll(files, taken, urlOf) {
  let sent = 0;
  try {
    for (const file of files) {
      await send(urlOf("upload", file) + (taken.has(file) ? "&replace=1" : ""), file);
      sent += 1;
    }
  } catch (error) {
    const rest = files.length - sent - 1;
    toast(`${nameOf(files[sent])} was not uploaded${rest ? `, nor the ${rest} after it` : ""}. ${error.message}`, { bad: true });
  }
  if (sent) toast(`Uploaded ${sent > 1 ? `${sent} files` : nameOf(files[0])}.`);
}

async function uploadAll(files) {
  const { folder, upload: owner } = browser().dataset;
  const urlOf = (action, file) => `${owner}/${action}?${new URLSearchParams({ path: `${folder}/${nameOf(file)}` })}`;
  sending += 1;
  try {
    const taken = await findTaken(files, urlOf);
    if (!taken.size || (await mayReplace(taken))) await sendAll(files, taken, urlOf);
    else toast("Nothing was uploaded.");
  } catch (error) {
    toast(`Nothing was uploaded. ${error.message}`, { bad: true });
  }
  sending -= 1;
  await refresh();
}

document.addEventListener("click", ({ target }) => {
  const chooser = target.closest("[data-chooses]");
  if (chooser) document.getElementById(chooser.dataset.chooses).click();
});
document.addEventListener("change", ({ target }) => {
  if (target.type !== "file") return;
  uploadAll([...target.files]);
  target.value = "";
});

for (const name of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(name, (event) => {
    if (!browser() || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    browser().classList.toggle("receiving", name === "dragover");
    if (name === "drop") uploadAll([...event.dataTransfer.files]);
  });
}

addEventListener("beforeunload", (event) => {
  if (sending) event.preventDefault();
});
