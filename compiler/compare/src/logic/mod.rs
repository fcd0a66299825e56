//! Defines formulas over the parts of a request, and a search for a request that satisfies them.
//!
//! A formula is a tree of conjunctions and negations. Each atom tests one part, so a value can be found for
//! each part on its own.

mod solve;
mod text;
mod values;

use std::collections::BTreeMap;
use std::ops::Not;
use std::rc::Rc;

use aee_lang::{Comparison, Host, Unless};

pub use self::solve::solve;
pub use self::text::{Normalization, Pattern, names_in};
pub use self::values::HostRole;

/// A part of a request, which is a variable of the formulas. No part's value limits another's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RequestPart {
    Host,
    /// This is the address that a name resolves to.
    Address,
    Port,
    Secure,
    Verb,
    Path,
    /// This is the path of a registry's download, where `Path` is the registry's own.
    Download,
    Name,
    /// This flag says whether a route sends the request.
    Routed,
    /// This is the model that the sandbox asked for, if a route sends the request.
    RequestedModel,
    Program,
    /// This flag says whether the named lockfile pins the package.
    Pinned(String),
    /// This is a package that needs the one which is asked for.
    NeededBy,
    /// This says how recently the version was published: it is [`NEWEST`] less the age in milliseconds.
    Freshness,
    GpuIndex,
    /// This flag says whether a write is of the given kind.
    Write(Unless),
    Argument(u8),
    Attribute(Vec<String>, AttributeFacet),
}

/// The [`RequestPart::Freshness`] of a version that was published just now.
pub const NEWEST: i128 = u64::MAX as i128;

/// An aspect of an attribute that a `when` tests. Each is a variable of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AttributeFacet {
    Type,
    Text,
    Number,
    /// This is the attribute's text read as a path, and `IsPath` says whether it is one.
    Path,
    IsPath,
    /// These are the entries of a list of paths.
    Entries,
}

/// A test of one part. All the atoms on one part are of the same variant.
#[derive(PartialEq, Eq, Hash)]
pub enum Atom {
    /// The value is a small number whose bit is set here.
    Among(u32),
    Between(i128, i128),
    Bits {
        mask: u64,
        operator: Comparison,
        value: u64,
    },
    Text(Pattern),
    Host(Host, HostRole),
    Program(String),
    /// The value is a list that is not empty, and this formula holds with each entry as [`ENTRY`].
    Every(Formula),
}

/// The part that stands for one entry of a list, in the formula of an [`Atom::Every`].
pub const ENTRY: RequestPart = RequestPart::Path;

/// The value of one part.
#[derive(Clone)]
pub enum Value {
    Number(i128),
    Text(Rc<str>),
    Host(Host),
    List(Rc<[Assignment]>),
}

/// A request, as a value for each part. A part that is left out is zero, or empty.
#[derive(Clone, Default)]
pub struct Assignment(pub BTreeMap<RequestPart, Value>);

impl Assignment {
    pub fn number(&self, part: &RequestPart) -> i128 {
        if let Some(Value::Number(number)) = self.0.get(part) { *number } else { 0 }
    }

    pub fn text(&self, part: &RequestPart) -> &str {
        if let Some(Value::Text(text)) = self.0.get(part) { text } else { "" }
    }

    pub fn list(&self, part: &RequestPart) -> &[Self] {
        if let Some(Value::List(entries)) = self.0.get(part) { entries } else { &[] }
    }

    pub fn host(&self, part: &RequestPart) -> Option<&Host> {
        if let Some(Value::Host(host)) = self.0.get(part) { Some(host) } else { None }
    }
}

/// An atom or a conjunction, which is negated unless it is `positive`. Clones share their tree.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Formula {
    positive: bool,
    node: Rc<Node>,
}

#[derive(PartialEq, Eq, Hash)]
enum Node {
    Atom(RequestPart, Atom),
    All(Vec<Formula>),
}

pub fn atom(part: RequestPart, atom: Atom) -> Formula {
    Formula { positive: true, node: Rc::new(Node::Atom(part, atom)) }
}

pub fn text(part: RequestPart, pattern: Pattern) -> Formula {
    atom(part, Atom::Text(pattern))
}

/// Returns the formula that a flag is 1 if `set`, and otherwise 0.
pub fn flag(part: RequestPart, set: bool) -> Formula {
    atom(part, Atom::Among(1 << u32::from(set)))
}

/// Returns the conjunction, so `all([])` is true.
pub fn all(each: impl IntoIterator<Item = Formula>) -> Formula {
    let is_true = |one: &Formula| one.positive && matches!(&*one.node, Node::All(inner) if inner.is_empty());
    match <[_; 1]>::try_from(each.into_iter().filter(|one| !is_true(one)).collect::<Vec<_>>()) {
        Ok([only]) => only,
        Err(several) => Formula { positive: true, node: Rc::new(Node::All(several)) },
    }
}

/// Returns the disjunction, so `any([])` is false.
pub fn any(each: impl IntoIterator<Item = Formula>) -> Formula {
    !all(each.into_iter().map(Not::not))
}

impl Not for Formula {
    type Output = Self;
    fn not(self) -> Self {
        Self { positive: !self.positive, ..self }
    }
}

impl Formula {
    pub fn holds(&self, assignment: &Assignment, budget: &mut Budget) -> bool {
        budget.0 = budget.0.saturating_sub(1);
        self.positive
            == match &*self.node {
                Node::Atom(part, atom) => atom.holds(assignment.0.get(part)),
                Node::All(each) => each.iter().all(|one| one.holds(assignment, budget)),
            }
    }

    /// Returns whether the formula only joins atoms that must hold, with no negation or choice.
    pub fn is_plain(&self) -> bool {
        self.positive
            && match &*self.node {
                Node::Atom(..) => true,
                Node::All(each) => each.iter().all(Self::is_plain),
            }
    }

    /// Calls `see` for each atom.
    pub fn visit(&self, see: &mut impl FnMut(&RequestPart, &Atom)) {
        match &*self.node {
            Node::Atom(part, atom) => see(part, atom),
            Node::All(each) => {
                for one in each {
                    one.visit(see);
                }
            }
        }
    }
}

/// The steps that are left. They are counted and not timed, so every machine gives the same answer.
pub struct Budget(pub u64);

/// The search gave up, because it ran out of steps or would take too much memory.
pub struct BudgetExhausted;

impl Budget {
    pub fn spend(&mut self, steps: usize) -> Result<(), BudgetExhausted> {
        self.0 = self.0.saturating_sub(steps as u64);
        if self.0 == 0 { Err(BudgetExhausted) } else { Ok(()) }
    }
}
