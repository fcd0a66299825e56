//! The modules `std.github` and `std.gitlab`, and the attribute `repository` that the first relies on.

use serde_json::{Value, json};

use super::{Web, web};
use crate::support::{GIT, Run, needs};

const GITHUB: &str = "use std.github repo \"acme/app\" host \"forge.test\"\n";
const GITLAB: &str = "use std.gitlab repo \"acme/app\" host \"forge.test\"\n";
const BRANCH: &str = "git switch -qc agent/fix; git commit -q --allow-empty -m fix; git push -qu origin HEAD";
const REPOSITORY: &str = "repository(owner: $owner, name: $name)";

impl Web {
    /// Runs a script with the token in the variables that the modules read.
    #[track_caller]
    fn run_logged_in(&self, rules: &str, script: &str) -> Run {
        let mut shim = self.shim(rules, &[], &format!("{GIT}\n{script}"));
        Run::of(shim.env("GH_TOKEN", &self.token).env("GITLAB_TOKEN", &self.token)).started()
    }

    /// Each curl command line must get its status, and only those that get 200 may reach the forge.
    #[track_caller]
    fn expect_logged_in(&self, rules: &str, cases: &[(u16, String)]) {
        self.take_requests();
        let curl = |(_, line): &(_, _)| format!("curl -gs -o /dev/null -w '%{{http_code}}\\n' {line}\n");
        let run = self.run_logged_in(rules, &cases.iter().map(curl).collect::<String>());
        let found =
            run.stdout.lines().zip(cases).map(|(status, case)| (status.parse().unwrap(), case.1.clone()));
        assert_eq!(Vec::from_iter(found), cases);
        assert_eq!(self.take_requests().len(), cases.iter().filter(|case| case.0 == 200).count());
    }
}

fn post(body: &Value) -> String {
    format!("--json '{body}' https://forge.test/api/graphql")
}

/// Returns a request for `document`, whose variables name a repository of acme.
fn query(name: &str, document: &str) -> Value {
    let text = format!("query Q($owner: String!, $name: String!) {document}");
    json!({ "query": text, "variables": { "owner": "acme", "name": name } })
}

fn ask_for_id(name: &str) -> String {
    post(&query(name, &format!("{{ {REPOSITORY} {{ id }} }}")))
}

fn mutation(field: &str, id: &str) -> String {
    post(&json!({ "query": format!("mutation {{ {field}(input: {{repositoryId: \"{id}\"}}) {{ id }} }}") }))
}

#[test]
fn both_modules_pass_strictly_and_keep_the_token_to_their_hosts() {
    let lab = crate::support::Lab::new();
    lab.policy(
        r#"use std.github repo "acme/app"
           use std.github repo "acme/other" branches "fix/*"
           use std.gitlab repo "acme/team/app"
           use std.gitlab repo "acme/other"
           expect allow git push "https://github.com/acme/other" refs "refs/heads/fix/a"
           expect deny git push "https://github.com/acme/app" refs "refs/heads/fix/a"
           expect allow http POST "https://api.github.com/repos/acme/app/pulls"
           expect deny http PUT "https://api.github.com/repos/acme/app/pulls/1/merge"
           expect allow graphql mutation "https://api.github.com/graphql" fields "createPullRequest"
             when { repository == "acme/other" }
           expect deny graphql query "https://api.github.com/graphql" fields "repository"
             when { repository == "acme/third" }
           expect allow http POST "https://gitlab.com/api/v4/projects/acme%2Fteam%2Fapp/merge_requests""#,
    );
    lab.host("aeepc check --strict ../../policy.aee");
    lab.policy(
        r#"use std.github repo "acme/app" host "github.corp.test:8443"
           use std.gitlab repo "acme/app" host "gitlab.corp.test"
           expect allow http GET "https://github.corp.test:8443/api/v3/repos/acme/app/pulls"
           expect deny http GET "https://api.github.corp.test:8443/repos/acme/app/pulls"
           expect deny http GET "https://api.github.com/repos/acme/app/pulls""#,
    );
    lab.host("aeepc check --strict ../../policy.aee");
}

#[test]
fn git_and_gh_do_the_work_on_one_repository_and_never_see_the_token() {
    needs!("git", "gh");
    let web = web!().with_forge();
    let work = format!(
        "set -e; env > seen; git fetch -q; {BRANCH}; gh pr create -t Fix -b Text
         gh pr view 1 --json title -q .title; gh issue view 2 --json title -q .title; gh pr list
         gh api repos/acme/app/pulls -f title=Fix"
    );
    let run = web.run_logged_in(GITHUB, &work);
    run.exits(0).prints("https://forge.test/pull/1\nA pull request\nAn issue\n{}");
    assert!(!run.stderr.contains("denied"), "{run:#?}");
    assert!(web.refs("acme/app").contains("agent/fix fix"));
    assert!(web.read("seen").contains("GH_TOKEN=") && !web.read("seen").contains(&web.token));

    let elsewhere = "git push -q origin HEAD:main; echo $?
        git push -q https://forge.test/acme/other HEAD:refs/heads/agent/fix; echo $?
        gh pr create -R acme/other -H agent/fix -B main -t Fix -b Text > /dev/null; echo $?";
    web.run_logged_in(GITHUB, elsewhere).prints("1\n128\n1\n");
    assert!(!web.refs("acme/other").contains("agent/fix"));
    let both = format!("{GITHUB}{}", GITHUB.replace("acme/app", "acme/other"));
    web.run_logged_in(&both, &format!("{elsewhere}; gh pr create -t Fix -b Text"))
        .prints("1\n0\n0\nhttps://forge.test/pull/1\n");
    assert!(web.refs("acme/app").contains("heads/main first"));
}

#[test]
fn github_allows_no_merge_no_gist_and_no_other_repository() {
    let rest =
        |status, method: &str, path: &str| (status, format!("-X {method} https://forge.test/api/v3/{path}"));
    let cases = [
        rest(200, "GET", "repos/acme/app/pulls"),
        rest(200, "GET", "repos/acme/app/issues/2/comments"),
        rest(200, "POST", "repos/acme/app/pulls"),
        rest(403, "PUT", "repos/acme/app/pulls/1/merge"),
        rest(403, "POST", "repos/acme/app/merges"),
        rest(403, "POST", "repos/acme/app/issues"),
        rest(403, "POST", "gists"),
        rest(403, "GET", "repos/acme/other/pulls"),
        (200, ask_for_id("app")),
        (200, mutation("createPullRequest", "R_acme")),
        (403, mutation("mergeBranch", "R_acme")),
        (403, ask_for_id("other")),
        (403, mutation("createPullRequest", "R_acme_other")),
        (403, post(&json!({ "query": "{ viewer { gists { totalCount } } }" }))),
    ];
    web!().expect_logged_in(GITHUB, &cases);
}

#[test]
fn an_id_is_learnt_only_from_a_plain_reply_of_the_same_endpoint() {
    let rules = r#"secret forge = env "GH_TOKEN"
        allow graphql query "https://forge.test/api/graphql" with forge
        allow graphql mutation "https://forge.test/api/graphql", "https://echo.test/api/graphql" with forge
          when { repository == "acme/app" }"#;
    let create = mutation("createPullRequest", "R_acme");
    let plain = format!("{{ {REPOSITORY} {{ id }} }}");
    // The forge answers each of these with the ID of acme/app.
    let doubtful = [
        query("app", &format!("{{ {REPOSITORY} {{ id: description }} }}")),
        query("app", &format!("{{ {REPOSITORY} {{ id ...F }} }} fragment F on Repository {{ id: name }}")),
        query("app", &format!("{{ {REPOSITORY} {{ id }} repository: node(id: \"R\") {{ id }} }}")),
        query("app", &format!("{{ ours: {REPOSITORY} {{ id }} repository: node(id: \"R\") {{ id }} }}")),
        query("app", &format!("{plain} query Other {{ viewer {{ id }} }}")),
    ];
    let mut cases = vec![(403, create.clone())];
    cases.extend(doubtful.iter().flat_map(|query| [(200, post(query)), (403, create.clone())]));
    cases.extend([
        (200, ask_for_id("other")),
        (403, mutation("createPullRequest", "R_acme_other")),
        (200, ask_for_id("app")),
        (200, create.clone()),
        (403, create.replace("forge.test", "echo.test")),
    ]);
    let web = web!();
    web.expect_logged_in(rules, &cases);
    web.expect_logged_in(rules, &[(403, create)]);
}

#[test]
fn gitlab_allows_one_project_and_no_merge() {
    needs!("git");
    let web = web!().with_forge();
    let push = format!("{BRANCH}; git fetch -q; echo $?; git push -q origin HEAD:main; echo $?");
    web.run_logged_in(GITLAB, &push).prints("0\n1\n");
    assert!(web.refs("acme/app").contains("agent/fix fix"));

    let rest = |status, method: &str, path: &str| {
        let token = "-H \"Private-Token: $GITLAB_TOKEN\"";
        (status, format!("{token} -X {method} https://forge.test/api/v4/projects/{path}"))
    };
    let cases = |other| {
        [
            rest(200, "GET", "acme%2Fapp"),
            rest(200, "GET", "acme%2Fapp/merge_requests/1/notes"),
            rest(200, "GET", "acme%2Fapp/issues?state=opened"),
            rest(200, "POST", "acme%2Fapp/merge_requests"),
            rest(403, "PUT", "acme%2Fapp/merge_requests/1/merge"),
            rest(403, "POST", "acme%2Fapp/merge_requests/1/notes"),
            rest(403, "POST", "acme%2Fapp/snippets"),
            rest(403, "GET", "acme%2Fapp/variables"),
            rest(403, "GET", "acme%2Fapp-private/issues"),
            rest(403, "GET", "7/issues"),
            rest(other, "GET", "acme%2Fother/issues"),
            rest(other, "POST", "acme%2Fother/merge_requests"),
        ]
    };
    web.expect_logged_in(GITLAB, &cases(403));
    web.expect_logged_in(&format!("{GITLAB}{}", GITLAB.replace("acme/app", "acme/other")), &cases(200));
}
