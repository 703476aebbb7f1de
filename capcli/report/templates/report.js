const gallery = document.getElementById("gallery");
const search = document.getElementById("search");
const order = document.getElementById("order");
const ascendingCards = [...gallery.children];
const normalizeText = (text) => text.normalize("NFC").toLowerCase();
const texts = ascendingCards.map((card) =>
  normalizeText([...card.querySelectorAll(".name, .question, .caption, li")].map((part) => part.textContent).join(" ")));

function filterCards() {
  const terms = normalizeText(search.value).split(/\s+/);
  ascendingCards.forEach((card, i) => { card.hidden = !terms.every((term) => texts[i].includes(term)); });
  document.getElementById("count").value = `${ascendingCards.filter((card) => !card.hidden).length} shown`;
}

watchWords(gallery);
search.addEventListener("input", filterCards);
order.addEventListener("change", () => {
  gallery.append(...(order.selectedIndex ? [...ascendingCards].reverse() : ascendingCards));
});
filterCards();
