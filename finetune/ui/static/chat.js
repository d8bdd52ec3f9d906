// The chat under Try. Each model goes on from its own answers, and only this tab remembers them.
"use strict";

const chat = document.getElementById("chat");
const histories = { tuned: [], base: [] };
let answering = null;

async function ask() {
  const text = chat.elements.question.value.trim();
  const images = await Promise.all([...(chat.elements.images?.files ?? [])].map(asDataUri));
  if (!text && !images.length) return;
  const blocks = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const question = { role: "user", content: images.length ? blocks : text };
  const exchange = showQuestion(text, images);
  const answers = {};

  answering = new AbortController();
  setAnswering(true, "Loading the models…");
  const body = JSON.stringify({ tuned: [...histories.tuned, question], base: [...histories.base, question] });
  let problem = null;
  try {
    const response = await fetch(chat.action, { method: "POST", body, signal: answering.signal });
    if (!response.ok) problem = await problemOf(response);
    for await (const update of response.ok ? linesOf(response) : []) {
      if (update.status) setAnswering(true, update.status);
      if (update.error && update.side) showProblem(cardOf(exchange, update).querySelector(".answer"), update.error);
      else if (update.error) problem = update.error;
      else if (update.side) {
        answers[update.side] = update.messages;
        showAnswer(exchange, update);
      }
    }
  } catch (error) {
    if (error.name !== "AbortError") problem = await problemOf(null);
  }

  if (problem) {
    showProblem(exchange.querySelector(".grid"), problem);
  } else if (exchange.isConnected) {
    for (const side in answers) histories[side].push(question, ...answers[side]);
  }
  setAnswering(false, "");
}

function asDataUri(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.readAsDataURL(file);
  });
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function showQuestion(text, images) {
  const exchange = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  const pictures = images.map((src) => Object.assign(new Image(), { src, alt: "Your image" }));
  exchange.querySelector(".question").append(...pictures, text);
  document.getElementById("turns").append(exchange);
  chat.elements.question.value = "";
  if (chat.elements.images) chat.elements.images.value = "";
  exchange.scrollIntoView();
  return exchange;
}

function cardOf(exchange, update) {
  return exchange.querySelector(`[data-side=${update.side}]`);
}

function showAnswer(exchange, update) {
  const card = cardOf(exchange, update);
  card.querySelector(".answer").innerHTML = update.html; // the server's template has escaped the model's text
  card.querySelector("h3 small").textContent = update.note;
}

function setAnswering(isAnswering, status) {
  chat.elements.send.disabled = isAnswering;
  chat.elements.stop.hidden = !isAnswering;
  document.getElementById("turns").ariaBusy = isAnswering;
  document.getElementById("chat-state").textContent = status;
}

if (chat) {
  chat.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!chat.elements.send.disabled) ask();
  });
  chat.elements.question.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    chat.requestSubmit();
  });
  chat.elements.stop.addEventListener("click", () => answering.abort());
  chat.addEventListener("reset", () => {
    answering?.abort();
    document.getElementById("turns").replaceChildren();
    for (const side in histories) histories[side] = [];
  });
}
