//! Answers the broker's questions, which need the host's files, the audit log or the user's terminal.
//!
//! One thread receives the questions and feeds the tracer in order. Every other question gets a thread of its
//! own, so that a slow answer holds up no other.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_broker::{Asked, LabelSource, Question};
use aee_confine::Channel;
use aee_denials::{DenialReporter, Tracer};
use aee_files::marks::UNMARKABLE;
use aee_files::{Alias, Views};
use aee_gateway::{Lockfiles, RewriteRefused};
use aee_history::History;
use aee_output::Notices;
use aee_plan::Access;

use super::command_rules::CommandJudge;
use crate::label_gate::{Cause, LabelGate};
use crate::network::history_error_notice;

/// Why a question has no answer, or why the answer is no. It travels to the broker as a plain string.
#[derive(Debug, serde::Serialize, thiserror::Error)]
#[serde(transparent)]
#[error("{0}")]
struct AnswerError(String);

impl AnswerError {
    fn of_history(cause: &io::Error) -> Self {
        Self(format!("its history cannot be read: {cause}"))
    }
}

/// What is needed to answer the broker's questions.
pub struct Answerer {
    pub views: Arc<Views>,
    pub denials: Arc<DenialReporter>,
    pub history: Option<Arc<History>>,
    pub lockfiles: Arc<Lockfiles>,
    pub commands: Arc<CommandJudge>,
    pub label_gate: Option<Arc<LabelGate>>,
    pub notices: Notices,
}

impl Answerer {
    /// Starts the thread that receives questions. It ends when init does.
    pub fn start(self, questions: Channel, mut tracer: Option<Tracer>) -> io::Result<()> {
        let answerer = Arc::new(self);
        let serve = move || {
            while let Ok(received) = Asked::receive(&questions) {
                let Some(asked) = received else { continue };
                match (&asked.question, &mut tracer, &asked.procfs) {
                    (Question::Call(call), Some(tracer), Some(procfs)) => {
                        asked.answer(&tracer.observe(call, procfs))
                    }
                    _ => {
                        let answerer = Arc::clone(&answerer);
                        // Without a thread the question is dropped, and the call that needs it fails.
                        let _ = std::thread::Builder::new()
                            .name("answer".into())
                            .spawn(move || answerer.answer(&asked));
                    }
                }
            }
        };
        std::thread::Builder::new().name("answers".into()).spawn(serve).map(drop)
    }

    fn gain_label(
        &self,
        LabelSource { label, path, access, rule }: &LabelSource,
    ) -> Result<String, AnswerError> {
        let request =
            format!("{} {}", Vec::from(*access).concat(), self.views.launch().places.spell(path.as_ref()));
        let gate = self.label_gate.as_ref().ok_or_else(|| AnswerError(String::new()))?;
        gate.pass(Cause { label: label.clone(), request: request.clone(), rule: rule.clone() }).map_err(
            |why| {
                self.denials.report_refusal(path.as_ref(), *access, &why.to_string());
                AnswerError(format!("denied {request}: {why}"))
            },
        )
    }

    /// Answers one question. That may take long, since it may walk the workspace, run git, or write to a log
    /// that nobody reads.
    fn answer(&self, asked: &Asked) {
        let answer_from_history = |question: &dyn Fn(&History) -> io::Result<bool>| {
            let answer = self.history.as_deref().map_or(Ok(false), question);
            asked.answer(&answer.map_err(|error| AnswerError::of_history(&error)));
        };
        // The run itself remembers what could not be saved, so the write may go ahead.
        let record = |note: &dyn Fn(&History) -> io::Result<()>| {
            answer_from_history(&|history| {
                if let Err(error) = note(history) {
                    self.notices.say(history_error_notice(&error));
                }
                Ok(true)
            });
        };
        match &asked.question {
            Question::Aliases { generation } => {
                let portable = |Alias { real, name }| (OsString::from(real), OsString::from(name));
                let aliases = self.views.of_generation(*generation).and_then(|view| view.find_aliases());
                asked.answer(&aliases.map(|all| Vec::from_iter(all.into_iter().map(portable))));
            }
            Question::HardLinks { generation } => {
                let portable = |(id, name): (_, PathBuf)| (id, OsString::from(name));
                let links = self.views.of_generation(*generation).and_then(|view| view.find_hard_links());
                asked.answer(&links.map(|all| Vec::from_iter(all.into_iter().map(portable))));
            }
            Question::HasFile { path, kind } => {
                answer_from_history(&|history| history.has_file(Path::new(path), *kind, &asked.content))
            }
            Question::MayRemove { path, kind } => {
                answer_from_history(&|history| history.may_remove(Path::new(path), *kind, &asked.content))
            }
            Question::MayPin { path } => {
                asked.answer(&match self.lockfiles.check_rewrite(Path::new(path), &asked.content) {
                    Ok(()) => Ok(true),
                    Err(RewriteRefused::NothingApproved) => Ok(false),
                    Err(why) => Err(AnswerError(why.to_string())),
                })
            }
            Question::HasDirectory { path } => {
                answer_from_history(&|history| history.has_directory(Path::new(path)))
            }
            Question::RefsChange { gitdir, place } => {
                record(&|history| history.before_refs_change(gitdir.as_ref(), place.as_ref()))
            }
            Question::SettingsChange { gitdir, change } => {
                record(&|history| history.before_settings_change(gitdir.as_ref(), change))
            }
            Question::Settings { gitdir } => {
                let settings = self.history.as_ref().map(|history| history.settings(gitdir.as_ref()));
                // Where no record can be kept, the user is told at the first change that needs one.
                asked.answer(&Ok::<_, AnswerError>(settings.and_then(Result::ok).unwrap_or_default()));
            }
            Question::Call(call) => asked.answer(&self.denials.report_syscall(call, None)),
            Question::Impossible { call, path, obstacle } => {
                asked.answer(&self.denials.report_impossible(call, path.as_ref(), *obstacle))
            }
            Question::Command(command) => asked.answer(&self.commands.decide(command, asked)),
            Question::Label(source) => asked.answer(&self.gain_label(source)),
            Question::Unmarkable { path } => {
                asked.answer(&self.denials.report_refusal(path.as_ref(), Access::WRITE, UNMARKABLE))
            }
            Question::Denied(denied) => asked.answer(&self.denials.report_broker_denial(denied)),
        }
    }
}
