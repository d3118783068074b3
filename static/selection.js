// Selects sandboxes in the list with checkboxes, for an action on all of them. Shift+click selects a range.

const bar = document.getElementById("selection");
const all = document.getElementById("select-all");
const boxes = () => [...document.querySelectorAll("#sandboxes tbody input")];
let anchor;

/** morph.js keeps a selected row that the list no longer has. Its state is unknown, so none is shown. */
function markUnlisted() {
  for (const row of document.querySelectorAll(".off-page")) {
    row.querySelector("[data-status]").textContent = "No longer listed";
    row.lastElementChild.replaceChildren();
    if (!row.querySelector("input:checked")) row.remove();
  }
}

function update() {
  markUnlisted();
  const ids = boxes().filter((box) => box.checked).map((box) => box.value);
  const count = ids.length;
  document.getElementById("kill-selected").dataset.confirm =
    `Kill ${count} ${count === 1 ? "sandbox" : "sandboxes"}? This deletes the memory, files and checkpoints of ${ids.join(", ")}.`;
  all.checked = count > 0 && count === boxes().length;
  all.indeterminate = count > 0 && !all.checked;
  bar.hidden = !count;
  bar.querySelector("output").textContent = `${count} selected`;
}

document.getElementById("list").addEventListener("click", ({ target, shiftKey }) => {
  const listed = boxes();
  if (target === all) {
    for (const box of listed) box.checked = all.checked;
  } else if (listed.includes(target)) {
    const ends = [listed.indexOf(target), listed.indexOf(anchor)];
    const between = shiftKey && ends[1] >= 0 ? listed.slice(Math.min(...ends), Math.max(...ends) + 1) : [];
    for (const box of between) box.checked = target.checked;
    anchor = target;
  }
  update();
});

document.addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !document.querySelector("dialog[open]")) bar.reset();
});
// Or an action would also reach the sandboxes that the new filter leaves out.
document.addEventListener("query-changed", () => bar.reset());
bar.addEventListener("reset", () => setTimeout(update));
document.addEventListener("refreshed", update);
update();
