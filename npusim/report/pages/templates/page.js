const collator = new Intl.Collator("en", { numeric: true });

// Numbers sort largest first at the first click, and words from A. Cells without a number stay last.
function sortBy(heading) {
  const numeric = heading.classList.contains("number");
  const ascending = heading.ariaSort ? heading.ariaSort === "descending" : !numeric;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = ascending ? "ascending" : "descending";

  const sign = ascending ? 1 : -1;
  const cell = (row) => row.cells[heading.cellIndex];
  const order = (row) => Number(cell(row).dataset.order?.replace("inf", "Infinity") ?? sign * Infinity);
  const compare = numeric
    ? (a, b) => order(a) - order(b)
    : (a, b) => collator.compare(cell(a).textContent, cell(b).textContent);
  const body = heading.closest("table").tBodies[0];
  for (const row of [...body.rows].sort((a, b) => sign * compare(a, b))) body.append(row);
}

function filter(listing, text) {
  listing.querySelector("input").value = text;
  for (const row of listing.querySelector("tbody").rows) {
    row.hidden = !row.textContent.toLowerCase().includes(text.toLowerCase());
  }
}

async function draw(chart) {
  const spec = JSON.parse(chart.textContent);
  const { view } = await vegaEmbed(chart, spec, { actions: false });
  // A click on an op leads to its row, and from there to its source nodes.
  view.addEventListener("click", (event, item) => {
    const listing = chart.closest("section").querySelector(".listing");
    if (!listing || !item?.datum?.name) return;
    filter(listing, item.datum.name);
    listing.scrollIntoView({ behavior: "smooth", block: "nearest" });
  });
}

for (const listing of document.querySelectorAll(".listing")) {
  listing.querySelector("input").addEventListener("input", (event) => filter(listing, event.target.value));
  for (const heading of listing.querySelectorAll("th")) heading.addEventListener("click", () => sortBy(heading));
}
await Promise.all([...document.querySelectorAll(".chart")].map(draw));
document.body.dataset.drawn = performance.now();

