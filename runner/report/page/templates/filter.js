// Keeps the lines that hold every word typed, in themselves or in their section's heading.
const filter = document.getElementById("filter");
filter.hidden = false;
filter.addEventListener("input", () => {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  document.body.classList.toggle("filtered", words.length > 0);
  for (const section of document.querySelectorAll("section.op, #failures")) {
    const heading = [...section.querySelectorAll("h2, h3:not(figure h3), .shared")].map((one) => one.textContent);
    const lines = [...section.querySelectorAll("tbody tr")];
    for (const line of lines) {
      const text = [...heading, line.textContent].join(" ").toLowerCase();
      line.hidden = !words.every((word) => text.includes(word));
    }
    section.hidden = words.length > 0 && lines.every((line) => line.hidden);
  }
});
