// Requests to the dashboard's routes.

const token = new URLSearchParams(location.search).get("token");

const queryOf = (key, values) => new URLSearchParams(values.map((value) => [key, value]));

// The server's own words, as against a failure to reach it.
class Refusal extends Error {}

async function get(path) {
  const response = await fetch(path, { headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (!response.ok) throw Object.assign(new Refusal((await response.text()).trim()), { status: response.status });
  return response;
}

// Its `jobs` are in the order in which they are shown. One that was listed twice is given in its later state.
async function getCluster() {
  const { running, queued, ended, ...cluster } = await (await get("api/cluster")).json();
  const latest = new Map([...queued, ...running, ...ended].map((job) => [job.id, job]));
  return { ...cluster, jobs: [...running, ...queued, ...ended].filter((job) => latest.get(job.id) === job) };
}

const getLog = async (id, rank) => (await get(`api/jobs/${id}/logs/${rank}`)).text();
const getDifferences = async (ids) => (await get(`api/differences?${queryOf("job", ids)}`)).json();

// Its `series` are a map by name, which has those of `names` that the job has.
async function getJob(id, names) {
  const view = await (await get(`api/jobs/${id}?${queryOf("series", names)}`)).json();
  const point = ([step, value, least, most]) => ({ step, value, least, most });
  const entries = view.series.map(({ name, latest, points }) => [name, { latest, points: points.map(point) }]);
  return { ...view, series: new Map(entries) };
}
