// Uploads files to the folder that the file browser shows, one at a time.
// It uses XMLHttpRequest, because fetch does not report an upload's progress.

import { refresh } from "./live.js";
import { confirmed, element, toast } from "./messages.js";
import { Refusal, TOKEN_HEADER, UNREACHABLE, request, token } from "./session.js";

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

async function uploadAll(files) {
  const { folder, upload: owner } = browser().dataset;
  const uploaded = [];
  sending += 1;
  for (const [at, file] of files.entries()) {
    const name = file.webkitRelativePath || file.name;
    const query = new URLSearchParams({ path: `${folder}/${name}` });
    try {
      if (JSON.parse(await request(`${owner}/files/exists?${query}`))) {
        if (!(await confirmed(`Replace ${name}? There is a file of that name already.`, "Replace"))) continue;
        query.set("replace", "1");
      }
      await send(`${owner}/upload?${query}`, file);
      uploaded.push(name);
    } catch (error) {
      const rest = files.length - at - 1;
      toast(`${name} was not uploaded${rest ? `, nor the ${rest} after it` : ""}. ${error.message}`, { bad: true });
      break;
    }
  }
  if (uploaded.length) toast(`Uploaded ${uploaded.length > 1 ? `${uploaded.length} files` : uploaded[0]}.`);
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
