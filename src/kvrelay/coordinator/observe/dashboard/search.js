// Which requests the text in the search box stands for.

const REPLY_PREFIX = /^(chat)?cmpl-(?=.)/; // a reply's id is its request's, after this

/** 0 if no id of the request has `wanted` in it, and more for a closer match. */
export function closeness({ request_id, reply_id }, wanted) {
  if (request_id === wanted) return 3;
  const text = wanted.toLowerCase();
  const ids = [request_id, reply_id ?? ""].map((id) => id.toLowerCase());
  const parts = [text, text.replace(REPLY_PREFIX, "")];
  if (parts.some((part) => ids.includes(part))) return 2;
  return Number(parts.some((part) => ids.some((id) => id.includes(part))));
}

/** The closest first, and then the newest. A request can be in several of the joined lists. */
export function search(requests, wanted) {
  const distinct = new Map(requests.map((r) => [`${r.started} ${r.choice} ${r.request_id}`, r]));
  return [...distinct.values()]
    .map((request) => ({ request, rank: closeness(request, wanted) }))
    .filter(({ rank }) => rank)
    .sort((a, b) => b.rank - a.rank || b.request.started - a.request.started)
    .map(({ request }) => request);
}
