//! Implements `start`: leaves a supervisor running by itself, and returns when its sandbox takes commands.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::sync::Mutex;
use std::time::Duration;

use aee_control::{Port, Reply, Status};
use aee_output::{SafeJson, say};
use aee_supervisor::{Options, SETUP_FAILED, Stay};
use rustix::process::{Pid, WaitOptions, setsid, waitpid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::arguments::StartArgs;
use crate::{launch_options, report};

const USUAL_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

pub fn start(StartArgs { launch, owner, idle_timeout, format }: StartArgs) -> u8 {
    let idle_timeout = idle_timeout.or(owner.is_none().then_some(USUAL_IDLE_TIMEOUT));
    let reply = match launch_options(launch) {
        Ok(options) => {
            start_supervisor(options, owner.and_then(Pid::from_raw), idle_timeout).unwrap_or_else(|error| {
                let message = format!("the sandbox did not start: {error}");
                say(&message);
                Reply::failed(message)
            })
        }
        Err(error) => Reply::failed(error),
    };
    report(
        format,
        reply.sandbox.as_ref().map(describe).unwrap_or_default(),
        SafeJson::line(&reply),
        reply.ok,
    );
    if reply.ok { 0 } else { SETUP_FAILED }
}

/// Forks the supervisor, and returns what it says of the start. Until then it has our terminal and standard
/// error, for its notices and for a secret's command that asks for a password.
fn start_supervisor(
    options: Options,
    owner: Option<Pid>,
    idle_timeout: Option<Duration>,
) -> io::Result<Reply> {
    let (reader, writer) = io::pipe()?;
    let writer = Mutex::new(Some(writer));
    let announce = Box::new(move |reply| {
        if let Some(writer) = writer.lock().ok().and_then(|mut writer| writer.take()) {
            let _ = detach_and_say(writer, &reply);
        }
    });
    let options = Options { stay: Some(Stay { owner, idle_timeout, announce }), ..options };
    let supervisor = aee_sys::fork(move || aee_supervisor::run(&options))?;
    let mut line = String::new();
    BufReader::new(reader).read_line(&mut line)?;
    let reply = serde_json::from_str::<Reply>(&line);
    if !reply.as_ref().is_ok_and(|reply| reply.ok) {
        waitpid(Some(supervisor), WaitOptions::empty())?;
    }
    reply.map_err(|_| io::Error::other("it ended before it could take a command"))
}

/// Lets go of the caller's terminal and descriptors, so that nobody waits for this process to end.
fn detach_and_say(mut writer: PipeWriter, reply: &Reply) -> io::Result<()> {
    aee_output::flush();
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?;
    aee_sys::close_inherited()?;
    setsid()?;
    writer.write_all((SafeJson::line(reply) + "\n").as_bytes())
}

fn describe(Status { name, ports, .. }: &Status) -> String {
    let port = |port: &Port| format!("  {}\n", crate::control::describe_port(port));
    format!("{name}: started\n{}", String::from_iter(ports.iter().map(port)))
}
