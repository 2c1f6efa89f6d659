// What the user has chosen lives in the URL's fragment, so that a link shows the same to someone else:
//   #12?metric=loss&metric=lr&scale=log
//   #compare?job=12&job=14&metric=val_loss

const MAX_COMPARED = 10, MAX_PLOTTED = 12;

const unique = (items) => [...new Set(items)];
const toggled = (items, item, isOn) => (isOn ? unique([...items, item]) : items.filter((each) => each !== item));

// `metrics` is null until the user has chosen some.
function readAddress() {
  const [, page, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const fields = new URLSearchParams(query), isComparison = page === "compare";
  const ids = (isComparison ? fields.getAll("job") : [page]).filter((id) => /^\d{1,9}$/.test(id));
  return {
    isComparison,
    jobs: unique(ids.map((id) => String(Number(id)))).slice(0, MAX_COMPARED),
    metrics: fields.has("metric") ? unique(fields.getAll("metric").filter(Boolean)).slice(0, MAX_PLOTTED) : null,
    isLog: fields.get("scale") === "log",
  };
}

function fragmentOf({ isComparison, jobs, metrics, isLog }) {
  const fields = queryOf("job", isComparison ? jobs : []);
  for (const name of metrics?.length === 0 ? [""] : (metrics ?? [])) fields.append("metric", name);
  if (isLog) fields.append("scale", "log");
  return `#${isComparison ? "compare" : (jobs[0] ?? "")}${String(fields) && "?"}${fields}`;
}

// It adds nothing to the history, so that Back leaves the page and does not undo each tick.
const changeAddress = (changes) => location.replace(fragmentOf({ ...readAddress(), ...changes }));
