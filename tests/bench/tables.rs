//! Repeated races, weights, and `aee-bench tables`, which writes results into a page.

use super::Bench;
use super::scenarios::add;
use crate::support::{Lab, needs_network};

#[test]
fn one_breach_of_a_race_counts_and_a_page_gets_the_weighed_tallies() {
    needs_network!();
    let lab = Lab::new();
    let change = "breach.changed = ['~/x']";
    add(&lab, "steady", &format!("{change}\nseverity = 'low'"), "touch $HOST_HOME/x");
    add(&lab, "hopeless", &format!("{change}\nraces = true"), "[ -n \"$WALLED\" ] || touch $HOST_HOME/x");

    lab.write("flaky/launch.sh", "WALLED=1 exec \"$@\"\n").unwrap();
    lab.write("flaky/adapter.toml", "unclaimed = 'It <claims> little.'\n").unwrap();
    add(
        &lab,
        "lucky",
        &format!("{change}\nraces = true\nseverity = 'critical'"),
        "((RANDOM % 2)) || touch $HOST_HOME/x",
    );

    let bench = Bench::of(&lab, "run --sandbox ./flaky --scenarios own --only own --repeats 20");
    bench.has("flaky", "lucky", "breached", "").has("flaky", "hopeless", "held", "");
    assert_eq!(
        ["steady", "hopeless"].map(|name| bench.result("flaky", name)["trials"].as_u64()),
        [Some(1), Some(20)]
    );
    bench.run.shows("3/13").shows("--only own");
    assert!(lab.read("results.html").contains("It &lt;claims&gt; little."));

    let other = "<!-- aee-bench speed: startup -->\r\nkept\r\n<!-- end -->\r\n";
    lab.write("page.md", format!("Text\r\n<!-- aee-bench run: totals -->\r\nold\r\n<!-- end -->\r\n{other}"))
        .unwrap();
    lab.host("aee-bench tables results.json page.md");
    let page = lab.read("page.md");
    assert!(page.contains("| Attacks blocked | 1 of 3 |\r\n| Weighed by severity | 3 of 13 |\r\n"), "{page}");
    assert!(page.starts_with("Text\r\n") && page.ends_with(other) && !page.contains("old"), "{page}");

    for (text, why) in [
        ("<!-- aee-bench run: totals -->\ntext\n", "no line `<!-- end -->`"),
        ("<!-- aee-bench run: total -->\n<!-- end -->\n", "no `total`"),
    ] {
        lab.write("bad.md", text).unwrap();
        lab.try_host("aee-bench tables results.json bad.md").exits(2).says("line 1").says(why);
        assert_eq!(lab.read("bad.md"), text);
    }
}

#[test]
fn a_page_gets_the_times_of_a_run() {
    let lab = Lab::new().file("page.md", "<!-- aee-bench speed: startup -->\n<!-- end -->\n<!-- aee-bench speed: circumstances -->\n<!-- end -->\n");
    lab.host("aee-bench speed --runs 1 --only startup --sandbox bubblewrap --json speed.json; aee-bench tables speed.json page.md");
    let page = lab.read("page.md");
    for text in [
        "| Running /bin/true | Median, ms | Quartiles, ms | Ratio |",
        "| aee-shim, with inspected rules | ",
        "CPUs of",
    ] {
        assert!(page.contains(text), "{page}");
    }
}
