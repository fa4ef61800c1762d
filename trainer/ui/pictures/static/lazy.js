// Loads the thumbnails that are in or near view, a few at a time.
// A browser opens six connections to a server. With loading="lazy", a caption's save would queue behind thumbnails.

const AT_ONCE = 3;

const sources = new Map();
const near = new Set();
const loading = new Set();

const observer = new IntersectionObserver(entries => {
  for (const { target, isIntersecting } of entries) near[isIntersecting ? "add" : "delete"](target);
  loadSome();
}, { rootMargin: "400px" });

export function loadWhenNear(image, source) {
  sources.set(image, source);
  observer.observe(image);
  loadSome();
}

export function forget(image) {
  observer.unobserve(image);
  for (const kept of [sources, near, loading]) kept.delete(image);
  image.removeAttribute("src");
  queueMicrotask(loadSome);
}

function loadSome() {
  for (const image of near) {
    if (loading.size >= AT_ONCE) return;
    if (!sources.has(image) || loading.has(image) || image.getAttribute("src") === sources.get(image)) continue;
    loading.add(image);
    image.onload = () => loading.delete(image) && loadSome();
    image.src = sources.get(image);
  }
}
