//! Loads a policy together with every file and built-in module that it `use`s.
//!
//! Each file is parsed once for each set of arguments. Its rules are added once for each distinct set of `except` targets under which
//! it is reached, so a diamond of imports stays linear. A policy that allows a GPU gets `std.gpu` without
//! naming it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::rc::Rc;

use crate::check::import::{Exception, Import, Module};
use crate::check::parameters::Arguments;
use crate::check::{self, CheckedFile};
use crate::cross_checks;
use crate::diagnostic::{Code, Diagnostic, Source, Span};
use crate::lexer::MAX_NESTING;
use crate::policy::{Effect, Kind, Origin, Policy, Rule};
use crate::std_modules::STD;

/// The size of the largest policy file that is accepted.
pub const MAX_FILE_BYTES: usize = 8 << 20;
/// The bound on the bytes of each file times the `except` targets applied to it, summed over all files.
const MAX_WORK: usize = 64 << 20;
/// Each file counts this much toward `MAX_WORK` besides its size, so that empty files are bounded too.
const WORK_PER_FILE: usize = 64;

/// The contents of a policy file, which have not been checked yet.
pub struct File {
    /// Identifies the file. Every path to one file must give the same ID.
    pub id: String,
    /// The name that diagnostics show in `file:line`.
    pub name: String,
    pub bytes: Vec<u8>,
}

impl File {
    /// Returns the built-in module with this name, such as `std.base`.
    pub fn built_in(name: &str) -> Option<Self> {
        let (name, text) = STD.iter().find(|(known, _)| *known == name)?;
        Some(Self { id: format!("<{name}>"), name: (*name).to_owned(), bytes: text.as_bytes().to_vec() })
    }
}

/// Finds the files that a policy `use`s.
pub trait Files {
    /// Reads `path`, as a `use` spells it in the file with this ID and name. The error's text is shown to the
    /// user.
    fn read(&mut self, from_id: &str, from_name: &str, path: &str) -> io::Result<File>;
}

/// The result of loading a policy. The policy is complete only if no diagnostic is an error.
pub struct Checked {
    pub policy: Policy,
    pub diagnostics: Vec<Diagnostic>,
}

impl Checked {
    pub fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }
}

/// Loads and checks `roots`, as if one file used each of them.
pub fn load(roots: Vec<File>, files: &mut dyn Files) -> Checked {
    let mut loader = Loader {
        files,
        checked: Checked { policy: Policy::default(), diagnostics: Vec::new() },
        loaded_by_id: HashMap::new(),
        added: HashSet::new(),
        stack: Vec::new(),
        sources_changed: BTreeMap::new(),
        work: 0,
    };
    for root in roots {
        let loaded = loader.load_file(root, &Arguments::new());
        loader.report_missing_values(&loaded);
        loader.add_rules(&loaded, &[]);
    }
    // A GPU grant brings in `std.gpu`. A policy that uses that module itself, perhaps with an `except`, keeps
    // it as written.
    let grants_gpu = |rule: &&Rule| rule.effect == Effect::Allow && matches!(rule.kind, Kind::Gpu(_));
    if let Some(origin) = loader.checked.policy.rules.iter().find(grants_gpu).map(|rule| rule.origin.clone())
        && let Some(module) = File::built_in("std.gpu")
            .filter(|file| !loader.loaded_by_id.contains_key(&(file.id.clone(), Arguments::new())))
    {
        let loaded = loader.load_file(module, &Arguments::new());
        loader.checked.policy.modules.insert(loaded.source, origin);
        loader.add_rules(&loaded, &[]);
    }
    loader.finish()
}

/// Loads and checks a policy that uses only built-in modules.
pub fn load_text(text: &str) -> Checked {
    struct NoFiles;
    impl Files for NoFiles {
        fn read(&mut self, _: &str, _: &str, _: &str) -> io::Result<File> {
            Err(io::Error::other("only a built-in module can be used here"))
        }
    }
    load(vec![File { id: "policy".into(), name: "policy".into(), bytes: text.into() }], &mut NoFiles)
}

/// A file that has been read and checked by itself.
struct LoadedFile {
    id: String,
    name: String,
    source: usize,
    size: usize,
    parsed: CheckedFile,
    /// The file behind each of its imports, or `None` for one that cannot be read. These are opened only
    /// once.
    imported: std::cell::OnceCell<Vec<Option<Rc<LoadedFile>>>>,
}

/// Where an `except` target was written: the index of its source, its start and its end.
type ExceptLocation = (usize, usize, usize);

struct Loader<'a> {
    files: &'a mut dyn Files,
    checked: Checked,
    loaded_by_id: HashMap<(String, Arguments), Rc<LoadedFile>>,
    /// Each source whose rules have been added, with the `except` targets that were applied to them.
    added: HashSet<(usize, Vec<ExceptLocation>)>,
    /// The chain of files that led to the one being added.
    stack: Vec<Rc<LoadedFile>>,
    /// For each `except` target, the sources whose rules it took something from.
    sources_changed: BTreeMap<ExceptLocation, BTreeSet<usize>>,
    /// The work done so far, which `MAX_WORK` bounds.
    work: usize,
}

impl Loader<'_> {
    /// Checks a file and registers it as a source, unless it has been loaded before.
    fn load_file(&mut self, file: File, arguments: &Arguments) -> Rc<LoadedFile> {
        let key = (file.id.clone(), arguments.clone());
        if let Some(loaded) = self.loaded_by_id.get(&key) {
            return Rc::clone(loaded);
        }
        let index = self.checked.policy.sources.len();
        let (source, mut parsed) = parse(&file.name, &file.bytes, index, arguments);
        if !arguments.is_empty() {
            self.work += file.bytes.len() + parsed.parameters.filled_bytes;
        }
        self.checked.policy.sources.push(source);
        self.checked.policy.expects.append(&mut parsed.expects);
        self.checked.diagnostics.append(&mut parsed.diagnostics);
        let File { id, name, bytes } = file;
        let loaded = Rc::new(LoadedFile {
            id,
            name,
            source: index,
            size: bytes.len() + parsed.parameters.filled_bytes,
            parsed,
            imported: Default::default(),
        });
        self.loaded_by_id.insert(key, Rc::clone(&loaded));
        loaded
    }

    fn open_import(&mut self, from: &LoadedFile, import: &Import) -> Option<Rc<LoadedFile>> {
        let file = match &import.module {
            Module::Std(name) => File::built_in(name)?,
            Module::File(path) => match self.files.read(&from.id, &from.name, path) {
                Ok(file) => file,
                Err(reason) => {
                    let help = format!("the path is absolute, or relative to {}", from.name);
                    self.report(
                        from,
                        &import.span,
                        Code::UnreadableModule,
                        format!("cannot read {path}: {reason}"),
                        &help,
                    );
                    return None;
                }
            },
        };
        if self.work > MAX_WORK && !import.arguments.is_empty() {
            let message =
                "with this the policy passes 64 MiB, counting a file once for each `use` with parameters";
            self.report(from, &import.span, Code::TooLarge, message.to_owned(), "use it fewer times");
            return None;
        }
        let loaded = self.load_file(file, &import.arguments);
        self.check_arguments(from, import, &loaded);
        Some(loaded)
    }

    /// Reports each argument of a `use` that its module does not declare, and each value that it must give.
    fn check_arguments(&mut self, from: &LoadedFile, import: &Import, used: &LoadedFile) {
        let declared = &used.parsed.parameters.declared;
        let module = &used.name;
        for name in import.arguments.keys().filter(|name| !declared.contains_key(*name)) {
            let known = Vec::from_iter(declared.keys().map(String::as_str));
            let help = match crate::nearest(name, known.iter().copied().chain(["except", "because"])) {
                Some(near) => format!("did you mean `{near}`?"),
                None if known.is_empty() => "remove it; that module takes none".to_owned(),
                None => format!("use one of: {}", known.join(", ")),
            };
            self.report(
                from,
                &import.span,
                Code::BadParameter,
                format!("{module} has no parameter `{name}`"),
                &help,
            );
        }
        for (name, _) in declared.iter().filter(|(_, parameter)| parameter.value.is_none()) {
            let help = format!("after the module's name, add: {name} \"VALUE\"");
            self.report(
                from,
                &import.span,
                Code::BadParameter,
                format!("{module} needs a value for `{name}`"),
                &help,
            );
        }
    }

    /// Reports each parameter with no default in a file that no `use` gives values to.
    fn report_missing_values(&mut self, root: &LoadedFile) {
        for (name, parameter) in root.parsed.parameters.declared.iter().filter(|(_, one)| one.value.is_none())
        {
            let module = if File::built_in(&root.name).is_some() {
                root.name.clone()
            } else {
                format!("\"./{}\"", root.name)
            };
            let help = format!(
                "give it a default, or use this file from a policy:\n  use {module} {name} \"VALUE\""
            );
            self.report(root, &parameter.span, Code::BadParameter, format!("`{name}` has no value"), &help);
        }
    }

    /// Adds the rules of a file's imports and then its own, with the `except` targets taken out of each.
    fn add_rules(&mut self, loaded: &Rc<LoadedFile>, except: &[(&Exception, ExceptLocation)]) {
        if !self.added.insert((loaded.source, except.iter().map(|(_, location)| *location).collect())) {
            return;
        }
        self.work += (loaded.size + WORK_PER_FILE) * (1 + except.len());
        self.stack.push(Rc::clone(loaded));
        let imports = &loaded.parsed.imports;
        let imported = loaded
            .imported
            .get_or_init(|| imports.iter().map(|import| self.open_import(loaded, import)).collect());
        for (import, used) in imports.iter().zip(imported) {
            let Some(used) = used else { continue };
            let own_exceptions = import
                .except
                .iter()
                .map(|(exception, span)| (exception, (loaded.source, span.start, span.end)));
            let except: Vec<_> = except.iter().copied().chain(own_exceptions).collect();
            if self.may_import(loaded, import, used, except.len()) {
                for (_, location) in &except {
                    self.sources_changed.entry(*location).or_default();
                }
                if matches!(import.module, Module::Std(_)) {
                    let origin = Origin { source: loaded.source, span: import.span.clone() };
                    self.checked.policy.modules.entry(used.source).or_insert(origin);
                }
                self.add_rules(used, &except);
            }
        }
        self.stack.pop();
        for rule in &loaded.parsed.rules {
            let mut rule = Some(rule.clone());
            for (exception, location) in except {
                if exception.subtract_from(&mut rule) {
                    self.sources_changed.entry(*location).or_default().insert(loaded.source);
                }
            }
            self.checked.policy.rules.extend(rule);
        }
    }

    /// Whether `used` can be added without a cycle and within the limits. If it cannot, this reports why.
    fn may_import(
        &mut self,
        from: &LoadedFile,
        import: &Import,
        used: &LoadedFile,
        exceptions: usize,
    ) -> bool {
        let (code, message, help) = if let Some(start) = self.stack.iter().position(|open| open.id == used.id)
        {
            let names: Vec<_> = self.stack.iter().skip(start).map(|open| open.name.as_str()).collect();
            let message =
                format!("these files use each other in a cycle: {} -> {}", names.join(" -> "), used.name);
            (
                Code::UseCycle,
                message,
                "remove this line, or move the shared rules to a file that uses neither",
            )
        } else if self.stack.len() > MAX_NESTING {
            (
                Code::TooDeep,
                format!("`use` nests more than {MAX_NESTING} deep"),
                "use the files from one place",
            )
        } else if self.work + used.size * (1 + exceptions) > MAX_WORK {
            let message =
                "with this the policy passes 64 MiB, counting a file once more for each `except` on it";
            (
                Code::TooLarge,
                message.to_owned(),
                "use fewer files, or replace `except` lists with `deny` rules",
            )
        } else {
            return true;
        };
        self.report(from, &import.span, code, message, help);
        false
    }

    fn report(&mut self, loaded: &LoadedFile, span: &Span, code: Code, message: String, help: &str) {
        self.checked
            .diagnostics
            .push(Diagnostic::new(code, span.clone(), message, help).in_source(loaded.source));
    }

    /// Runs the checks that need the whole policy, and puts the diagnostics in order.
    fn finish(mut self) -> Checked {
        let conflicts = cross_checks::conflicts(&self.checked.policy);
        self.checked.diagnostics.extend(conflicts);
        if !self.checked.has_errors() {
            self.checked.diagnostics.extend(cross_checks::label_mistakes(&self.checked.policy));
        }
        if !self.checked.has_errors() {
            self.checked.diagnostics.extend(cross_checks::check_complete_policy(&self.checked.policy));
            for (&(source, start, end), changed) in &self.sources_changed {
                let (message, help) = if changed.is_empty() {
                    (
                        "no rule of that module names this, so the exception has no effect",
                        "check its spelling; `aeepc show std.NAME` prints a built-in module",
                    )
                } else if changed.iter().all(|changed| self.added.contains(&(*changed, Vec::new()))) {
                    (
                        "another `use` brings the same rules whole, so the exception has no effect",
                        "put the exception on that `use`; std.agent brings std.base and std.protect",
                    )
                } else {
                    continue;
                };
                self.checked
                    .diagnostics
                    .push(Diagnostic::new(Code::NoEffect, start..end, message, help).in_source(source));
            }
        }
        self.checked.diagnostics.sort_by_key(|diagnostic| (diagnostic.source, diagnostic.span.start));
        self.checked.diagnostics.dedup();
        let Policy { rules, conditional, label_sources, .. } = &mut self.checked.policy;
        label_sources.extend(rules.extract_if(.., |rule| rule.label.is_some()));
        conditional.extend(rules.extract_if(.., |rule| !rule.after.is_empty()));
        self.checked.policy.unapproved = self.checked.policy.without_approval().map(Box::new);
        self.checked
    }
}

/// Checks one file by itself, as the source with this index.
pub(crate) fn parse(name: &str, bytes: &[u8], index: usize, arguments: &Arguments) -> (Source, CheckedFile) {
    match decode(bytes) {
        Ok(text) => {
            let source = Source::new(name, text);
            let parsed = check::file(&source, index, arguments);
            (source, parsed)
        }
        Err((readable, mut error)) => {
            let source = Source::new(name, readable);
            error.span = source.text.len()..source.text.len();
            (source, CheckedFile { diagnostics: vec![error.in_source(index)], ..CheckedFile::default() })
        }
    }
}

/// Returns the bytes as text. An error comes with the text that precedes the fault.
fn decode(bytes: &[u8]) -> Result<&str, (&str, Diagnostic)> {
    if bytes.len() > MAX_FILE_BYTES {
        let message = format!("the file is larger than {} MiB", MAX_FILE_BYTES >> 20);
        return Err((
            "",
            Diagnostic::new(Code::TooLarge, 0..0, message, "split it, and join the parts with `use`"),
        ));
    }
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let text = valid.split('\0').next().unwrap_or(valid);
    if text.len() == bytes.len() {
        return Ok(text);
    }
    let message = "the file is not UTF-8 text from here on";
    Err((text, Diagnostic::new(Code::Encoding, 0..0, message, "if this is the right file, save it as UTF-8")))
}
