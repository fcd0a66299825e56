//! Makes the shim and its sandbox behave as one job of the caller's shell: signals, Ctrl-C and Ctrl-Z.

use aee_confine::Order;
use aee_output::{ENDING_SIGNALS, stop_waiting_for_readers};
use aee_sys::{Received, Signals};
use aee_terminal::Relay;
use rustix::process::{Signal, getpid, kill_current_process_group, kill_process};
use rustix::termios::SpecialCodeIndex;

use super::Session;

/// The signals that the shim handles itself, or passes on to the command.
pub const CAUGHT_SIGNALS: [Signal; 12] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::WINCH,
    Signal::CONT,
    Signal::TSTP,
    Signal::TTIN,
    Signal::TTOU,
];

/// The shim's signals, and the terminal that it shares with its caller.
pub struct Job {
    pub signals: Signals,
    pub relay: Option<Relay>,
    /// The caller's terminal has sent the shim `SIGINT`.
    got_interrupt: bool,
}

impl Job {
    pub fn new(signals: Signals, relay: Option<Relay>) -> Self {
        Self { signals, relay, got_interrupt: false }
    }

    /// Returns whether the caller typed Ctrl-C, either as a signal or as the last key in raw mode.
    pub fn was_interrupted(&mut self) -> bool {
        self.got_interrupt
            || self.relay.as_mut().is_some_and(|relay| relay.was_just_typed(SpecialCodeIndex::VINTR))
    }
}

impl Session<'_> {
    pub(super) fn handle_signals(&mut self) {
        while let Some(received) = self.job.signals.next() {
            self.handle_signal(&received);
        }
    }

    fn handle_signal(&mut self, &Received { signal, from_terminal }: &Received) {
        self.job.got_interrupt |= from_terminal && signal == Signal::INT;
        if ENDING_SIGNALS.contains(&signal) {
            stop_waiting_for_readers();
            // A paused command could not act on the signal.
            if self.limits.is_paused() {
                self.resume();
            }
        }
        match (signal, &self.job.relay) {
            // There is no command to pass a signal on to.
            _ if self.run.options.stay.is_some() => {
                if ENDING_SIGNALS.contains(&signal) {
                    self.dismiss();
                }
            }
            (Signal::WINCH, Some(relay)) => relay.resize(),
            (Signal::TSTP, _) => self.suspend(),
            (Signal::TTIN | Signal::TTOU, _) => {}
            _ => self.order(&Order::Signal {
                number: signal.as_raw(),
                whole_group: from_terminal || signal == Signal::CONT,
            }),
        }
    }

    /// Stops the sandbox and ourselves, and returns when the caller's shell resumes us.
    pub(super) fn suspend(&mut self) {
        self.order(&Order::Suspend);
        let mut typed = false;
        if let Some(relay) = &mut self.job.relay {
            relay.wait_for_output();
            relay.release();
            typed = relay.was_just_typed(SpecialCodeIndex::VSUSP);
        }
        self.limits.while_asleep(|| {
            // Ctrl-Z is meant for the whole job. The sandbox by itself may stop nothing outside but us.
            let _ = if typed {
                kill_current_process_group(Signal::TSTP)
            } else {
                kill_process(getpid(), Signal::TSTP)
            };
            aee_sys::yield_to(Signal::TSTP);
        });
        if let Some(relay) = &mut self.job.relay {
            relay.pump(false);
        }
        self.order(&Order::Continue);
    }
}
