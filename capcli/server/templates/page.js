const results = document.getElementById("results");
const picker = document.getElementById("picker");
const attentionByRoute = JSON.parse(results.dataset.attentionByRoute);  // only routes that have a model
const OOD_WARNING = "This photo is out-of-distribution (unlike the model's training images), so the text is likely wrong.";
let pendingCaption = Promise.resolve();  // requests are serialized, so that they do not fill the server's queue

function createTextElement(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className, dir: "auto" });
}

async function sendRequest(route, file, options) {
  const token = document.getElementById("token")?.value;
  const query = new URLSearchParams({ ...options, attention: attentionByRoute[route] });
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`${route}?${query}`, { method: "POST", body: file, headers });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.detail.replace(/^-: /, ""));
  return reply;
}

// Requests a prediction, shows its text in `line`, and returns the reply ({} on failure).
async function showPrediction(card, line, route, file, options) {
  const note = card.querySelector(".note");
  try {
    const reply = await sendRequest(route, file, options);
    line.textContent = reply.caption ?? reply.answer;
    note.textContent = reply.unfamiliar ? OOD_WARNING : "";
    if (reply.attention) showWords(card, line, reply.attention);
    return reply;
  } catch (error) {
    line.textContent = "";
    note.textContent = error.message;
    return {};
  }
}

function showWords(card, line, { picture, canvas, words }) {
  Object.assign(card.querySelector("img"), { src: `data:image/jpeg;base64,${picture}`, hidden: false });
  card.querySelector(".hint").hidden = false;
  line.replaceChildren(...words.flatMap(([separator, word, map]) => {
    const span = Object.assign(createTextElement("span", word), { tabIndex: 0, dir: "" });
    Object.assign(span.dataset, canvas, { map });
    return [separator, span];
  }));
}

function createCard(file) {
  const card = document.getElementById("card").content.firstElementChild.cloneNode(true);
  const image = card.querySelector("img");
  image.onerror = () => { image.hidden = true; };
  image.src = URL.createObjectURL(file);
  card.querySelector(".name").textContent = file.name;
  card.querySelector("form")?.addEventListener("submit", (event) => {
    event.preventDefault();
    const question = card.querySelector("input").value;
    const line = createTextElement("p", "…", "caption");
    card.querySelector(".answers").append(createTextElement("p", question, "question"), line);
    event.target.reset();
    showPrediction(card, line, "ask", file, { question });
  });
  if ("caption" in attentionByRoute) {
    const line = card.querySelector(".caption");
    line.textContent = "…";
    pendingCaption = pendingCaption.then(async () => {
      const { alternatives = [] } = await showPrediction(card, line, "caption", file, { count: 3 });
      card.querySelector("ul").append(...alternatives.map(({ caption }) => createTextElement("li", caption)));
    });
  }
  return card;
}

const addCards = (files) => results.prepend(...[...files].map(createCard));
picker.addEventListener("change", () => { addCards(picker.files); picker.value = ""; });
document.addEventListener("paste", (event) => addCards(event.clipboardData.files));
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => { event.preventDefault(); addCards(event.dataTransfer.files); });
watchWords(results);
