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

// A row stays if it has every word, in any column or among its source nodes.
function filter(listing) {
  const words = listing.querySelector("[type=search]").value.toLowerCase().match(/\S+/g) ?? [];
  const tone = listing.querySelector("[type=checkbox]:checked")?.value;
  const rows = [...listing.querySelector("tbody").rows];
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word)) || Boolean(tone && !row.querySelector(`.${tone}`));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  const all = `${rows.length.toLocaleString("en")} row${rows.length === 1 ? "" : "s"}`;
  listing.querySelector(".count").textContent = shown < rows.length ? `${shown.toLocaleString("en")} of ${all}` : all;
}

// Beside a narrow plot there is no room for names, so each goes above its bar.
function stackNames(spec) {
  for (const { data, mark, encoding } of spec.layer.filter((layer) => layer.encoding.y?.type === "nominal")) {
    Object.assign(encoding.y.axis, {
      labelAlign: "left", labelPadding: 0, labelOffset: -13, labelLimit: { expr: "width" }, maxExtent: 0,
    });
    if (mark.height) mark.height = 10;
    spec.height = 32 * new Set(data.values.map((row) => row[encoding.y.field])).size;
  }
}

function legendItem(text, colour) {
  const item = document.createElement("span");
  item.textContent = text;
  if (colour) Object.assign(item, { className: "tone", style: `--tone: ${colour}` });
  return item;
}

async function draw(figure) {
  const chart = figure.querySelector(".chart");
  const spec = JSON.parse(figure.querySelector("script").textContent);
  if (narrow.matches) stackNames(spec);
  // Vega's legends cannot wrap, so the page writes its own.
  const colours = spec.layer.map((layer) => layer.encoding.color).filter((colour) => colour?.field);
  for (const colour of colours) colour.legend = null;
  // A canvas takes no colour from a style sheet.
  const ink = getComputedStyle(chart).color;
  Object.assign(spec.config.axis, { labelColor: ink, titleColor: ink });

  figure.view?.finalize();
  const { view } = await vegaEmbed(chart, spec, { actions: false });
  figure.view = view;
  if (colours.length) {
    const scale = view.scale("color");
    const title = colours[0].title ? [legendItem(colours[0].title)] : [];
    figure.querySelector(".legend").replaceChildren(...title, ...scale.domain().map((x) => legendItem(x, scale(x))));
  }
  // A click on an op leads to its row, and from there to its source nodes.
  view.addEventListener("click", (event, item) => {
    const listing = figure.closest("section").querySelector(".listing");
    if (!listing || !item?.datum?.name) return;
    listing.querySelector("[type=search]").value = item.datum.name;
    for (const box of listing.querySelectorAll("[type=checkbox]")) box.checked = false;
    filter(listing);
    listing.scrollIntoView({ behavior: "smooth", block: "nearest" });
  });
}

const narrow = matchMedia("screen and (max-width: 600px)");
const listings = document.querySelectorAll(".listing");
const drawAll = () => Promise.all([...document.querySelectorAll("figure")].map(draw));

for (const listing of listings) {
  listing.addEventListener("input", () => filter(listing));
  for (const heading of listing.querySelectorAll("th")) heading.addEventListener("click", () => sortBy(heading));
}
// After Back the browser fills the fields in again, and does not say so.
for (const event of ["pageshow", "popstate"]) addEventListener(event, () => setTimeout(() => listings.forEach(filter)));
for (const media of [narrow, matchMedia("(prefers-color-scheme: dark)")]) media.addEventListener("change", drawAll);
listings.forEach(filter);
await drawAll();
document.body.dataset.drawn = performance.now();
