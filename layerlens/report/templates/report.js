// Every number is already in the page. This only shows, hides and reorders.

function driveSlider(slider) {
  const input = slider.querySelector("input");
  const options = [...slider.querySelectorAll(".option")];
  function show() {
    options.forEach((option, place) => (option.hidden = place !== input.valueAsNumber));
    input.setAttribute("aria-valuetext", options[input.valueAsNumber].dataset.goal);
  }
  input.addEventListener("input", show);
  // After Back, a browser puts the slider where it was, with no input event.
  addEventListener("pageshow", show);
}

function driveSamples(list) {
  const PAGE = 8;
  const body = list.querySelector("tbody");
  const rows = [...body.rows];
  const headings = [...list.querySelectorAll("th")];
  const [kind, order, more, count] = ["kind", "order", "more", "count"].map(id => document.getElementById(id));
  const collator = new Intl.Collator("en", { numeric: true });
  let limit = PAGE;

  function compare(first, second, column) {
    const [a, b] = [first.cells[column], second.cells[column]];
    const isNumber = "value" in a.dataset;
    return isNumber ? a.dataset.value - b.dataset.value : collator.compare(a.textContent, b.textContent);
  }
  function show() {
    const [column, direction] = order.value.split(" ");
    const chosen = rows.filter(row => kind.value in row.dataset);
    chosen.sort((a, b) => a.dataset[kind.value] - b.dataset[kind.value]);
    if (column) chosen.sort((a, b) => (direction === "ascending" ? 1 : -1) * compare(a, b, column));
    headings.forEach((heading, place) => heading.setAttribute("aria-sort", String(place) === column ? direction : "none"));
    rows.forEach(row => (row.hidden = true));
    chosen.slice(0, limit).forEach(row => (row.hidden = false));
    body.append(...chosen);
    list.querySelectorAll("p[data-kind]").forEach(note => (note.hidden = note.dataset.kind !== kind.value));
    count.textContent = `Showing ${Math.min(limit, chosen.length)} of the ${chosen.length} in this list.`;
    more.hidden = limit >= chosen.length;
  }
  headings.forEach((heading, column) => heading.querySelector("button")?.addEventListener("click", () => {
    order.value = `${column} ${order.value === `${column} ascending` ? "descending" : "ascending"}`;
    show();
  }));
  kind.addEventListener("change", () => { limit = PAGE; show(); });
  order.addEventListener("change", show);
  more.addEventListener("click", () => { limit += PAGE; show(); });
  addEventListener("pageshow", show);
}

function unfoldForPrint() {
  let folded = [];
  addEventListener("beforeprint", () => {
    folded = [...document.querySelectorAll("details:not([open])")];
    folded.forEach(details => (details.open = true));
  });
  addEventListener("afterprint", () => folded.forEach(details => (details.open = false)));
}

document.querySelectorAll("#slider").forEach(driveSlider);
document.querySelectorAll("#sample-list").forEach(driveSamples);
unfoldForPrint();
