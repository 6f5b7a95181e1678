// Whatever a user or a model wrote reaches the page through textContent alone.

const $ = (selector, within = document) => within.querySelector(selector);
const clone = (id) => $(id).content.firstElementChild.cloneNode(true);
const MODEL_FREE = new Set(["lookup", "recycle", "ngram", "prediction", "grammar"]);

let model = null;
let history = [];
let running = null; // The AbortController of the answer being written.

async function call(path, options = {}) {
  const key = $("#key").value.trim();
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("#unlock").hidden = false;
    throw new Error(key ? "That API key is wrong." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

function tokenSpan(token) {
  const span = document.createElement("span");
  span.textContent = token.text;
  span.className = span.title = token.origin;
  if (token.origin === "guess") {
    span.dataset.drafter = MODEL_FREE.has(token.drafter) ? "model-free" : "model";
    span.title = `drafted by ${token.drafter}`;
  }
  return span;
}

// Keeps the end in view if it is now. It measures once a frame, however fast the tokens come.
let following = false;
function follow() {
  if (following) return;
  following = true;
  const chat = $("#chat");
  const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 80;
  requestAnimationFrame(() => {
    if (atEnd) chat.scrollTop = chat.scrollHeight;
    following = false;
  });
}

// Streams an answer into the turn. Its stats stay null if it is stopped.
async function answer(turn, title, request) {
  const view = clone("#answer");
  const speed = $(".speed", view);
  const got = { ids: [], text: "", stats: null };
  const show = (rate, steps) =>
    `${rate.toFixed(1)} tokens/s · ${(got.ids.length / steps).toFixed(2)} tokens per step · ` +
    `${got.ids.length} tokens`;
  $("h2", view).textContent = title;
  $(".answers", turn).append(view);
  view.scrollIntoView({ block: "nearest" });
  try {
    const path = request.messages ? "v1/chat/completions" : "v1/completions";
    const body = JSON.stringify({ ...request, stream: true, trace: true });
    const response = await call(path, { method: "POST", body, signal: running.signal });
    let [steps, first] = [0, 0];
    for await (const event of events(response)) {
      const { trace, finish_reason: reason } = event.choices[0];
      if (!trace) continue;
      follow();
      $(".text", view).append(...trace.tokens.map(tokenSpan));
      for (const token of trace.tokens) {
        got.ids.push(token.id);
        got.text += token.text;
      }
      if (!steps++) first = performance.now();
      const seconds = Math.max(performance.now() - first, 1) / 1000;
      got.stats = trace.stats;
      speed.textContent = show(got.stats?.tokens_per_second ?? (got.ids.length - 1) / seconds, steps);
      if (reason === "length") speed.textContent += " · cut at the token limit";
    }
  } catch (error) {
    if (error.name !== "AbortError") {
      view.remove();
      throw error;
    }
    speed.textContent = "Stopped";
  }
  return got;
}

function comparison(fast, plain) {
  const same = fast.ids.join() === plain.ids.join() ? "The same tokens" : "The tokens differ";
  const ratio = fast.stats.tokens_per_second / plain.stats.tokens_per_second;
  return Number.isFinite(ratio) ? `${same}, at ${ratio.toFixed(2)}× the speed of plain.` : `${same}.`;
}

// Runs one thing at a time, and shows what goes wrong with it.
async function attempt(work) {
  if (running) return;
  const settle = (busy) => {
    running = busy ? new AbortController() : null;
    $("#stop").hidden = !busy;
    for (const button of document.querySelectorAll("#send, #clear, .compare")) {
      button.disabled = busy || !model;
    }
  };
  settle(true);
  $("#problem").hidden = true;
  try {
    await work();
  } catch (error) {
    $("#problem").textContent = error.message;
    $("#problem").hidden = false;
  }
  settle(false);
}

async function connect() {
  const { data } = await (await call("v1/models")).json();
  $("#unlock").hidden = true;
  model = data.find((each) => each.kind !== "speech");
  $("#model").textContent = (model ?? data[0]).id;
  if (!model) throw new Error("This model only transcribes. Post audio to /v1/audio/transcriptions.");
  if (model.kind === "text") $("#message").placeholder = "A text to continue";
}

async function send() {
  const content = $("#message").value;
  const messages = [...history, { role: "user", content }];
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  const request = {
    model: model.id,
    ...(model.kind === "chat" ? { messages } : { prompt: content }),
    temperature: number("#temperature"),
    max_tokens: number("#limit"),
    seed: crypto.getRandomValues(new Uint32Array(1))[0], // So that plain decoding samples the same tokens.
  };
  const turn = clone("#turn");
  $(".question", turn).textContent = content;
  $("#chat").append(turn);
  $("#hint").hidden = true;
  $("#message").value = "";
  const fast = await answer(turn, "Speculative", request).catch((error) => {
    turn.remove();
    $("#message").value ||= content;
    throw error;
  });
  history = [...messages, { role: "assistant", content: fast.text }];

  const compare = $(".compare", turn);
  compare.hidden = !fast.stats;
  compare.scrollIntoView({ block: "nearest" });
  compare.onclick = () =>
    attempt(async () => {
      $(".answer + .answer", turn)?.remove();
      const plain = await answer(turn, "Plain", { ...request, speculate: false });
      compare.hidden = Boolean(plain.stats);
      if (plain.stats) $(".comparison", turn).textContent = comparison(fast, plain);
    });
}

for (const [form, work] of [["#ask", send], ["#unlock", connect]]) {
  $(form).onsubmit = (event) => {
    event.preventDefault();
    attempt(work);
  };
}
$("#message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#send").click();
};
$("#stop").onclick = () => running?.abort();
$("#clear").onclick = () => {
  history = [];
  for (const turn of document.querySelectorAll("#chat article")) turn.remove();
};
attempt(connect);
