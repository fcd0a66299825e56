use serde_json::{Value, json};

use super::{KEY, web};

const RULES: &str = r#"allow graphql query "https://echo.test/graphql" fields "repository", "viewer*"
    allow graphql mutation "https://echo.test/graphql" fields "createPullRequest" with key
      when { args.input.repositoryId == "R_acme" }"#;

fn post(body: &Value) -> String {
    format!("-H 'Content-Type: application/json' -d '{body}' https://echo.test/graphql")
}

fn query(text: &str) -> Value {
    json!({ "query": text })
}

#[test]
fn root_fields_are_decided_through_aliases_fragments_batches_and_variables() {
    let create = |input: &str| {
        format!("mutation($id: ID = \"R_acme\", $all: In) {{ createPullRequest(input: {input}) {{ id }} }}")
    };
    let with = |input: &str, variables: Value| json!({ "query": create(input), "variables": variables });
    let cases = [
        (
            200,
            query(
                "{ deleteRepository: repository(name: \"mutation\") { anything } viewerName } # mutation { a }",
            ),
        ),
        (200, query("query { ...A ... on Query { repository } } fragment A on Query { viewer ...A }")),
        (200, json!([query("{ viewer }"), query("{ repository }")])),
        (200, query(&create(r#"{repositoryId: "R_\u0061cme"}"#))),
        (200, query(&create("{repositoryId: $id}"))),
        (200, with("$all", json!({ "all": { "repositoryId": "R_acme", "title": "a" } }))),
        (403, query("{ repository: search }")),
        (
            403,
            query(
                "{ ...A } fragment A on Query { ... { ...B } } fragment B on Query { search @skip(if: true) }",
            ),
        ),
        (403, json!([query("{ viewer }"), query("{ search }")])),
        (403, json!({ "query": "query A { viewer } mutation B { deleteRepository }", "operationName": "B" })),
        (403, query("mutation { repository }")),
        (403, query("subscription { repository }")),
        (403, query(&create("{repositoryId: \"R_stranger\"}"))),
        (403, query(&create("{title: \"R_acme\"}"))),
        (403, query(&create("{repositoryId: [\"R_acme\"]}"))),
        (403, with("{repositoryId: $id}", json!({ "id": "R_stranger" }))),
        (403, with("{repositoryId: $id}", json!({ "id": null }))),
        (403, with("$all", json!({ "all": { "repositoryId": "R_acme", "RepositoryId": "R_stranger" } }))),
        (
            403,
            query(
                "mutation { a: createPullRequest(input: {repositoryId: \"R_acme\"}) b: createPullRequest(input: {repositoryId: \"R_b\"}) }",
            ),
        ),
        (400, query(&create("{repositoryId: \"R_stranger\", repositoryId: \"R_acme\"}"))),
        (400, query("{ viewer")),
        (400, query("{ ...Absent }")),
        (400, query("{ viewer # \r search \n}")),
        (400, query(&format!("{{ viewer(a: {}1{}) }}", "[".repeat(5000), "]".repeat(5000)))),
        (400, query(&format!("{{ {} }}", "viewer ".repeat(1001)))),
        (400, json!({ "query": "{ viewer }", "Query": "{ search }" })),
        (400, json!({ "query": "{ viewer }", "extensions": { "persistedQuery": {} } })),
        (400, json!([])),
    ];
    let lines: Vec<_> = cases.iter().map(|(status, body)| (*status, post(body))).collect();
    let others = [
        (200, "-G --data-urlencode 'query={ viewer }' https://echo.test/graphql"),
        (403, "-G --data-urlencode 'query=mutation { a }' https://echo.test/graphql"),
        (403, "--json '{\"query\":\"{viewer}\"}' 'https://echo.test/graphql?query={search}'"),
        (403, "-d '{\"query\":\"{viewer}\"}' https://echo.test/graphql"),
        (400, "--json '{\"query\":\"{search}\",\"query\":\"{viewer}\"}' https://echo.test/graphql"),
        (413, "--json @large https://echo.test/graphql"),
    ];
    let web = web!();
    web.write("large", query(&format!("{{ viewer }}{}", " ".repeat(9 << 20))).to_string()).unwrap();
    web.expect(
        &format!("{KEY}{RULES}"),
        &lines.iter().map(|(status, line)| (*status, line.as_str())).chain(others).collect::<Vec<_>>(),
    );
}

#[test]
fn a_deny_holds_under_a_wider_rule_even_for_what_cannot_be_read() {
    let web = web!();
    let open = "allow http POST \"https://echo.test/**\"\n";
    let (delete, form) = (
        post(&query("mutation { deleteRepository }")),
        "-d 'query=mutation{deleteRepository}' https://echo.test/graphql",
    );
    web.expect(open, &[(200, &delete), (200, form)]);
    let but = format!("{open}deny graphql mutation \"https://echo.test/graphql\" fields \"delete*\"");
    web.expect(
        &but,
        &[
            (403, &delete),
            (403, form),
            (403, &format!("{delete}/")),
            (200, &post(&query("mutation { add }"))),
        ],
    );
    let reply: Value = serde_json::from_str(&web.run(&but, &format!("curl -s {delete}")).stdout).unwrap();
    assert_eq!(
        reply["errors"][0]["message"],
        "aee: denied graphql mutation \"https://echo.test/graphql\" fields \"deleteRepository\" by policy.aee:5"
    );
}
