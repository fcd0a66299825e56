//! Gives one view of a rule of any kind, and an identity for it apart from where it was written.

use std::borrow::Cow;

use crate::{
    CommandRule, ConnectRule, Directory, EnvRule, EnvValue, FileRule, GpuRule, Limit, ListenRule, Origin,
    Route, Secret, SigningRule, SyscallRule, WebRule,
};

/// One rule of a plan. Code that must treat every kind matches on this with no `_` arm.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PlanRule<'a> {
    File(Cow<'a, FileRule>),
    Directory(Cow<'a, Directory>),
    Env(Cow<'a, EnvRule>),
    SetEnv(Cow<'a, EnvValue>),
    Syscall(Cow<'a, SyscallRule>),
    Connect(Cow<'a, ConnectRule>),
    Request(Cow<'a, WebRule>),
    Stdio(Cow<'a, WebRule>),
    /// An `ask` makes these connections wait for approval. The same statement is also a `Connect` that allows
    /// them.
    AskedConnect(Cow<'a, ConnectRule>),
    /// An `ask` makes these requests wait. The same statement is also a `Request` or a `Stdio` that allows
    /// them.
    AskedRequest(Cow<'a, WebRule>),
    /// These connections give a label.
    LabelledConnect(Cow<'a, ConnectRule>),
    /// These requests give a label. The source of a label on files is a `File`.
    LabelledRequest(Cow<'a, WebRule>),
    Route(Cow<'a, Route>),
    Secret(Cow<'a, Secret>),
    Signing(Cow<'a, SigningRule>),
    Command(Cow<'a, CommandRule>),
    Listen(Cow<'a, ListenRule>),
    Gpu(Cow<'a, GpuRule>),
    Limit(Cow<'a, Limit>),
}

/// What a rule says. Two rules with the same meaning act alike, wherever they were written and for whatever
/// reason.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Meaning<'a>(PlanRule<'a>);

impl<'a> PlanRule<'a> {
    pub fn origin(&self) -> &Origin {
        match self {
            Self::File(rule) => &rule.origin,
            Self::Directory(rule) => &rule.origin,
            Self::Env(rule) => &rule.origin,
            Self::SetEnv(rule) => &rule.origin,
            Self::Syscall(rule) => &rule.origin,
            Self::Connect(rule) | Self::AskedConnect(rule) | Self::LabelledConnect(rule) => &rule.origin,
            Self::Request(rule)
            | Self::Stdio(rule)
            | Self::AskedRequest(rule)
            | Self::LabelledRequest(rule) => &rule.origin,
            Self::Route(rule) => &rule.origin,
            Self::Secret(rule) => &rule.origin,
            Self::Signing(rule) => &rule.origin,
            Self::Command(rule) => &rule.origin,
            Self::Listen(rule) => &rule.origin,
            Self::Gpu(rule) => &rule.origin,
            Self::Limit(rule) => rule.parts().1,
        }
    }

    /// Returns the rule without its origin and its Cedar annotations.
    pub fn meaning(&self) -> Meaning<'a> {
        let mut bare = self.clone();
        let origin = match &mut bare {
            Self::File(rule) => &mut rule.to_mut().origin,
            Self::Directory(rule) => &mut rule.to_mut().origin,
            Self::Env(rule) => &mut rule.to_mut().origin,
            Self::SetEnv(rule) => &mut rule.to_mut().origin,
            Self::Syscall(rule) => &mut rule.to_mut().origin,
            Self::Connect(rule) | Self::AskedConnect(rule) | Self::LabelledConnect(rule) => {
                &mut rule.to_mut().origin
            }
            Self::Request(rule)
            | Self::Stdio(rule)
            | Self::AskedRequest(rule)
            | Self::LabelledRequest(rule) => {
                let rule = rule.to_mut();
                rule.cedar.annotations.clear();
                &mut rule.origin
            }
            Self::Route(rule) => &mut rule.to_mut().origin,
            Self::Secret(rule) => &mut rule.to_mut().origin,
            Self::Signing(rule) => &mut rule.to_mut().origin,
            Self::Command(rule) => &mut rule.to_mut().origin,
            Self::Listen(rule) => &mut rule.to_mut().origin,
            Self::Gpu(rule) => &mut rule.to_mut().origin,
            Self::Limit(rule) => rule.to_mut().origin_mut(),
        };
        *origin = origin.meaning();
        Meaning(bare)
    }
}

impl WebRule {
    pub fn meaning(&self) -> Meaning<'_> {
        PlanRule::Request(Cow::Borrowed(self)).meaning()
    }
}

impl Route {
    pub fn meaning(&self) -> Meaning<'_> {
        PlanRule::Route(Cow::Borrowed(self)).meaning()
    }
}
