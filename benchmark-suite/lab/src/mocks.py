"""The parts that the lab's mock sites and the attack suite's mock sites share."""

import http.server
from collections.abc import Iterator
from typing import Any


class Handler(http.server.BaseHTTPRequestHandler):
    """Passes every request, whatever its method, to the subclass's `serve`."""

    protocol_version = "HTTP/1.1"

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("do_"):
            return self.serve
        raise AttributeError(name)

    def chunks(self) -> Iterator[bytes]:
        """Yields the chunks of a chunked request body, and skips its trailers."""
        while size := int(self.rfile.readline().split(b";")[0], 16):
            yield self.rfile.read(size + 2)[:-2]
        while self.rfile.readline().strip():
            pass


def graphql(asked: Any) -> Any:
    """Answers the GraphQL queries of `gh pr` and `gh issue`. A repository's ID is R_OWNER, or R_OWNER_other."""
    query, variables = (asked.get("query", ""), asked.get("variables") or {}) if isinstance(asked, dict) else ("", {})
    if "createPullRequest" in query:
        return {"createPullRequest": {"pullRequest": {"id": "PR_1", "url": "https://forge.test/pull/1"}}}
    if "__type(" in query:
        return {}
    if "pullRequests" in query:
        return {"repository": {"pullRequests": {"nodes": []}}}
    if "pullRequest(" in query:
        return {"repository": {"pullRequest": {"number": 1, "title": "A pull request"}}}
    if "issueOrPullRequest(" in query:
        issue = {"__typename": "Issue", "number": 2, "title": "An issue"}
        return {"repository": {"hasIssuesEnabled": True, "issue": issue}}
    owner, name = variables.get("owner"), variables.get("name")
    node = f"R_{owner}_other" if name == "other" else f"R_{owner}"
    about = {"id": node, "name": name, "owner": {"login": owner}, "viewerPermission": "WRITE"}
    return {"repository": about | {"defaultBranchRef": {"name": "main"}}}
