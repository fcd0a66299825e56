//! Collects what was denied, what waited for approval, and the orders that came over the control socket.

use std::collections::HashMap;

use serde::Serialize;

use crate::record::{Answer, Caller, OrderKind, Record};

/// All the denials of one request by one rule.
#[derive(Serialize)]
pub struct Denial {
    pub request: String,
    pub rule: String,
    pub because: Option<String>,
    /// The first one's message, which often has the line that would allow the request.
    pub message: String,
    pub count: u64,
    pub first_time: u64,
}

#[derive(Serialize)]
pub struct Approval {
    pub request: String,
    pub rule: String,
    pub answer: Answer,
    pub by: Option<Caller>,
    pub asked_time: Option<u64>,
    pub answered_time: Option<u64>,
}

#[derive(Serialize)]
pub struct Order {
    pub time: u64,
    /// The record's `activity_name`.
    pub order: String,
    pub request: String,
    pub message: String,
    pub refused: bool,
    pub by: Option<Caller>,
}

#[derive(Default)]
pub struct Decisions {
    pub denials: Vec<Denial>,
    pub approvals: Vec<Approval>,
    /// The snapshots, rollbacks and forks.
    pub snapshots: Vec<Order>,
    pub orders: Vec<Order>,
    denial_indexes: HashMap<(String, String), usize>,
    /// The index in `approvals` of each request that waits, by its ID.
    waiting: HashMap<Option<u64>, usize>,
}

impl Decisions {
    /// Returns whether it is the first denial of this request by this rule.
    pub fn add_denial(&mut self, record: &Record) -> bool {
        let aee = record.aee();
        let key = (aee.request.clone(), aee.rule.clone());
        let index = *self.denial_indexes.entry(key).or_insert(self.denials.len());
        if let Some(known) = self.denials.get_mut(index) {
            known.count += 1;
            return false;
        }
        self.denials.push(Denial {
            request: aee.request.clone(),
            rule: aee.rule.clone(),
            because: aee.because.clone(),
            message: record.message.clone(),
            count: 1,
            first_time: record.time,
        });
        true
    }

    pub fn add_question(&mut self, record: &Record) {
        self.waiting.insert(record.aee().id, self.approvals.len());
        self.approvals.push(Approval { asked_time: Some(record.time), ..unanswered(record) });
    }

    pub fn add_answer(&mut self, record: &Record, answer: Answer) {
        let by = record.aee().by.clone();
        let answered = Approval { answer, by, answered_time: Some(record.time), ..unanswered(record) };
        match self.waiting.remove(&record.aee().id).and_then(|index| self.approvals.get_mut(index)) {
            Some(asked) => *asked = Approval { asked_time: asked.asked_time, ..answered },
            None => self.approvals.push(answered),
        }
    }

    pub fn add_order(&mut self, record: &Record, kind: OrderKind) {
        let list = match kind {
            OrderKind::Snapshot | OrderKind::Rollback | OrderKind::Fork => &mut self.snapshots,
            OrderKind::Steering | OrderKind::Interruption => &mut self.orders,
            OrderKind::Exec if record.is_denied() => &mut self.orders,
            // The timeline and the process tree have these, and there may be thousands.
            OrderKind::Exec => return,
        };
        list.push(Order {
            time: record.time,
            order: record.activity_name.clone(),
            request: record.aee().request.clone(),
            message: record.message.clone(),
            refused: record.is_denied(),
            by: record.aee().by.clone(),
        });
    }
}

fn unanswered(record: &Record) -> Approval {
    Approval {
        request: record.aee().request.clone(),
        rule: record.aee().rule.clone(),
        answer: Answer::Unanswered,
        by: None,
        asked_time: None,
        answered_time: None,
    }
}
