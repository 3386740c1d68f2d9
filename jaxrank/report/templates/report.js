const collator = new Intl.Collator(undefined, { numeric: true });

function sortTable(table, heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const compare = "numeric" in heading.dataset ? (a, b) => parseFloat(a) - parseFloat(b) : collator.compare;
  const rows = [...table.tBodies[0].rows].map((row) => [row.cells[heading.cellIndex].textContent, row]);
  // Empty cells go last in either direction.
  rows.sort(([a], [b]) => (a && b ? sign * compare(a, b) : !a - !b));
  table.tBodies[0].replaceChildren(...rows.map(([, row]) => row));
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
}

function filterRows(table, text) {
  for (const row of table.tBodies[0].rows) {
    const textCells = [...row.cells].filter((cell, column) => !column || isNaN(parseFloat(cell.textContent)));
    row.hidden = !textCells.some((cell) => cell.textContent.toLowerCase().includes(text));
  }
}

for (const table of document.querySelectorAll(".sortable")) {
  for (const heading of table.tHead.rows[0].cells) heading.addEventListener("click", () => sortTable(table, heading));
  const searchInput = table.closest(".listing").querySelector("input");
  searchInput.addEventListener("input", () => filterRows(table, searchInput.value.trim().toLowerCase()));
}

for (const select of document.querySelectorAll(".appeals select")) {
  const appeals = select.closest(".appeals").querySelectorAll(".appeal");
  const showAppeal = () => appeals.forEach((appeal, index) => (appeal.hidden = index !== select.selectedIndex));
  select.addEventListener("change", showAppeal);
  addEventListener("pageshow", showAppeal); // A reload restores the selection.
}
