// The server renders every page. This keeps one up to date, uploads files, and shows that a form is at work.
"use strict";

const POLL_MILLISECONDS = 2000;
const FOCUSABLE = "a, button, input, select, textarea, [tabindex]";
const main = document.querySelector("main");

// Keeping up to date.

// Each region as the server last sent it, before any plot was drawn in it.
const sent = new Map([...main.querySelectorAll("[data-live]")].map((region) => [region.id, region.innerHTML]));
let latestReading = 0;

async function refresh() {
  const reading = ++latestReading;
  const response = await fetch(main.dataset.url).catch(() => null);
  const text = await response?.text().catch(() => null);
  if (reading !== latestReading) return;
  document.getElementById("offline").hidden = Boolean(text) && response.status !== 403;
  if (response?.status === 400) location.replace(main.dataset.url); // such as a run that was deleted
  if (!text || !response.ok) return;

  const fresh = new DOMParser().parseFromString(text, "text/html").querySelector("main");
  main.toggleAttribute("data-poll", fresh.hasAttribute("data-poll"));
  for (const region of fresh.querySelectorAll("[data-live]")) {
    const before = sent.get(region.id);
    // A region with a field in it is filled only once, so that nothing that was typed is lost.
    const isSettled = region.dataset.live === "once" && before.trim();
    if (region.innerHTML !== before && !isSettled) replaceRegion(document.getElementById(region.id), region);
  }
  drawPlots();
}

function replaceRegion(old, fresh) {
  sent.set(fresh.id, fresh.innerHTML);
  const focused = [...old.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
  const ticked = [...old.querySelectorAll(":checked")].map((box) => box.value);
  old.replaceChildren(...fresh.childNodes);
  for (const box of old.querySelectorAll("[type=checkbox]")) box.checked = ticked.includes(box.value);
  old.querySelectorAll(FOCUSABLE)[focused]?.focus({ preventScroll: true });
}

async function poll() {
  if (main.hasAttribute("data-poll") && !document.hidden) await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

let typing;

function filterBy(text) {
  const address = new URL(main.dataset.url, location);
  address.searchParams.set("q", text);
  moveTo(address);
  clearTimeout(typing);
  typing = setTimeout(refresh, 150);
}

function moveTo(address) {
  main.dataset.url = address;
  history.replaceState(null, "", address);
}

// Forms.

function showProblem(place, problem) {
  const box = Object.assign(document.createElement("div"), { className: "problem text", role: "alert" });
  box.textContent = [problem.what, problem.evidence, problem.fix].filter(Boolean).join("\n");
  place.replaceChildren(box);
}

async function problemOf(response) {
  const lost = { what: "The page's server does not answer.", fix: "Open the address that finetune ui has printed." };
  return (await response?.json().catch(() => null)) ?? lost;
}

async function upload(picker) {
  const [file] = picker.files;
  const state = document.getElementById("upload-state");
  if (!file) return;
  if (file.size > picker.dataset.most) {
    const fix = "Copy the file into the working directory, and type its name.";
    return showProblem(state, { what: `An upload may have ${picker.dataset.most / 2 ** 20} MiB at most.`, fix });
  }
  state.textContent = `Uploading ${file.name}…`;
  const address = `${picker.dataset.upload}&name=${encodeURIComponent(file.name)}`;
  const response = await fetch(address, { method: "PUT", body: file }).catch(() => null);
  picker.value = "";
  if (!response?.ok) return showProblem(state, await problemOf(response));
  state.textContent = `Uploaded ${file.name}.`;
  const field = document.getElementById(picker.dataset.into);
  field.value = (await response.json()).path;
  field.scrollLeft = field.scrollWidth; // the file's name is at the end
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

// The Start button runs the command that is shown, so it must not outlast a change to the form.
function outdateProposal() {
  const button = document.querySelector("#start button");
  if (!button) return;
  button.disabled = true;
  document.getElementById("stale").hidden = false;
}

document.addEventListener("input", ({ target }) => {
  if (target.matches("[data-filter]")) filterBy(target.value);
  if (target.closest("#settings")) outdateProposal();
});

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-upload]")) upload(target);
  if (target.matches("[data-submits]")) target.form.submit();
});

// Sorting in place keeps the ticks.
document.addEventListener("click", (event) => {
  if (!event.target.matches(".runs thead a")) return;
  event.preventDefault();
  moveTo(event.target.href);
  refresh();
});

document.addEventListener("submit", ({ target: form }) => {
  if (form.matches("[data-in-address]")) {
    form.action = `${form.getAttribute("action").split("?")[0]}?${new URLSearchParams(new FormData(form))}`;
  }
  const button = form.querySelector("[data-busy]");
  if (button) Object.assign(button, { textContent: button.dataset.busy, disabled: true });
});

// The back button would otherwise show a form that is still at work.
addEventListener("pageshow", (event) => event.persisted && location.reload());

if (main.dataset.url) moveTo(main.dataset.url + location.hash); // a form that was refused has left its own address
drawPlots();
setTimeout(poll, POLL_MILLISECONDS);
