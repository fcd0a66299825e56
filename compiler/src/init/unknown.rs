//! Notes the toolchains that a project uses and that `init` writes no rules for.

use super::StarterPolicy;
use super::project::Project;

/// Each toolchain, with the files that mark it. A mark that starts with a dot is the end of a name.
const TOOLCHAINS: [(&str, &[&str]); 17] = [
    ("Ruby's Bundler", &["Gemfile", ".gemspec"]),
    ("PHP's Composer", &["composer.json"]),
    (".NET", &[".csproj", ".fsproj", ".vbproj", ".sln", ".slnx"]),
    ("Elixir's Mix", &["mix.exs"]),
    ("Erlang's rebar", &["rebar.config"]),
    ("Dart's pub", &["pubspec.yaml"]),
    ("Swift's package manager", &["Package.swift"]),
    ("CocoaPods", &["Podfile"]),
    ("Haskell's Cabal or Stack", &[".cabal", "stack.yaml"]),
    ("sbt", &["build.sbt"]),
    ("Clojure's tools", &["deps.edn", "project.clj"]),
    ("Deno", &["deno.json", "deno.jsonc"]),
    ("Bazel", &["MODULE.bazel", "WORKSPACE.bazel"]),
    ("Conan or vcpkg", &["conanfile.txt", "conanfile.py", "vcpkg.json"]),
    ("Conda or Pixi", &["environment.yml", "pixi.toml"]),
    ("R's renv", &["renv.lock"]),
    ("Zig", &["build.zig.zon"]),
];

/// Adds a comment for each such toolchain, and returns their names.
pub fn note(project: &Project, starter: &mut StarterPolicy) -> Vec<&'static str> {
    let mut found = Vec::new();
    for (toolchain, marks) in TOOLCHAINS {
        let is_marked = |name: &str| {
            marks.iter().any(|mark| name == *mark || (mark.starts_with('.') && name.ends_with(mark)))
        };
        let Some(file) = project.files(is_marked).next() else { continue };
        if found.is_empty() {
            starter.section("`init` does not know these toolchains, so their downloads are denied.");
            starter.draft.comment("`aee-shim learn` drafts the rules that a build needs.");
        }
        starter.draft.comment(&format!("  {toolchain}, for {}", project.spell(file)));
        found.push(toolchain);
    }
    found
}
