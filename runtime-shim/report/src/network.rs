//! Sums up what left the sandbox, for each host and port. What was denied did not leave, and is not here.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::record::{PushedRef, Record, Traffic};
use crate::tally::Tally;

#[derive(Default, Serialize)]
pub struct Destination {
    /// `HOST:PORT`.
    pub address: String,
    pub connections: u64,
    /// The number of responses. If none is recorded, it is the number of operations that were allowed, of
    /// which one request may have several.
    pub requests: u64,
    pub statuses: Tally,
    pub traffic: Option<Traffic>,
    /// The names of the secrets that were sent.
    pub secrets: BTreeSet<String>,
    pub pushes: Vec<Push>,
    /// The rules that let something through.
    pub rules: BTreeSet<String>,
    /// What those rules allowed of inspected requests, as a policy would spell it.
    pub operations: Tally,
    /// The responses to each method and URL.
    pub responses: BTreeMap<String, Responses>,
}

#[derive(Default, Serialize)]
pub struct Responses {
    pub statuses: Tally,
    pub traffic: Option<Traffic>,
}

#[derive(Serialize)]
pub struct Push {
    pub time: u64,
    pub url: String,
    pub status: Option<u16>,
    #[serde(flatten)]
    pub update: PushedRef,
}

#[derive(Default)]
pub struct Network {
    destinations: BTreeMap<String, Destination>,
    inbound: Tally,
}

impl Network {
    pub fn add_connection(&mut self, record: &Record) {
        let destination = self.destination(record);
        destination.connections += 1;
        destination.rules.insert(record.aee().rule.clone());
    }

    pub fn add_inbound(&mut self, record: &Record) {
        self.inbound.add(&record.dst_endpoint.address());
    }

    pub fn add_connection_end(&mut self, record: &Record) {
        if !record.is_inbound() {
            Traffic::add(&mut self.destination(record).traffic, record.traffic);
        }
    }

    pub fn add_request(&mut self, record: &Record) {
        let destination = self.destination(record);
        destination.operations.add(&record.aee().request);
        destination.rules.insert(record.aee().rule.clone());
    }

    pub fn add_response(&mut self, record: &Record) {
        let destination = self.destination(record);
        let code = record.http_response.code;
        let status = status(record);
        destination.statuses.add(&status);
        Traffic::add(&mut destination.traffic, record.traffic);
        let responses = destination.responses.entry(record.request_line()).or_default();
        responses.statuses.add(&status);
        Traffic::add(&mut responses.traffic, record.traffic);
        for update in &record.aee().pushed {
            let url = record.url().to_owned();
            destination.pushes.push(Push { time: record.time, url, status: code, update: update.clone() });
        }
    }

    fn destination(&mut self, record: &Record) -> &mut Destination {
        let destination = self
            .destinations
            .entry(record.dst_endpoint.address())
            .or_insert_with_key(|address| Destination { address: address.clone(), ..Destination::default() });
        destination.secrets.extend(record.aee().secret.clone());
        destination
    }

    /// Returns the destinations and the inbound connections. Those that got a push or a secret come first,
    /// and then those that were sent the most.
    pub fn finish(self) -> (Vec<Destination>, Tally) {
        let mut all = Vec::from_iter(self.destinations.into_values());
        for destination in &mut all {
            let counted =
                if destination.statuses.is_empty() { &destination.operations } else { &destination.statuses };
            destination.requests = counted.total();
        }
        all.sort_by_key(|to| {
            let sent = to.traffic.unwrap_or_default().bytes_out;
            (to.pushes.is_empty(), to.secrets.is_empty(), Reverse((sent, to.requests + to.connections)))
        });
        (all, self.inbound)
    }
}

pub fn status(response: &Record) -> String {
    response.http_response.code.map_or("no reply".into(), |code| code.to_string())
}
