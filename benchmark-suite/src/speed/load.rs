//! `aee-bench load`: the hidden command that provides the clients and servers that `speed` measures.
//!
//! This program does the work itself, so that the work is as cheap as it can be and the sandbox's cost shows.
//! Most of the subcommands speak the line protocol of `Worker`.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Subcommand;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use super::{agents, https, tcp};

const REQUESTS: u32 = 200;
/// A series of requests stops after this long, so a slow sandbox makes fewer than `REQUESTS`.
const MAX_SERIES_TIME: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub enum Load {
    /// Serve `client` until the input ends
    Sink {
        address: SocketAddr,
        #[arg(long)]
        one_cpu: bool,
    },
    /// For each line of input, `up MIB`, `down MIB` or `connect COUNT`, do that and print the nanoseconds
    Client {
        address: String,
        #[arg(long)]
        one_cpu: bool,
    },
    /// Serve HTTPS until the input ends
    Site { address: SocketAddr, certificate: String, key: String },
    /// As `client`, over HTTPS; and for `small` or `areas COUNT`, print the nanoseconds for one request
    /// of many
    Requests { host: String },
    /// For each count on the input, open and close a file so often, and print the nanoseconds
    Files { path: PathBuf },
    /// Answer each MCP request on standard input
    Tools,
    /// For each line of input, call the tools of the server that this command starts, and print the
    /// nanoseconds for one
    Calls {
        #[arg(trailing_var_arg = true)]
        command: Vec<String>,
    },
    /// Serve a model over HTTP, whose every token is the time at which it is sent
    Model { address: SocketAddr },
    /// For each line of input, read one of its streams and print the median nanoseconds that a token took
    Tokens { host: String },
    /// Keep every CPU busy, and print how many were got
    Spin { milliseconds: u64 },
}

impl Load {
    pub fn run(self) -> io::Result<()> {
        if let Self::Sink { one_cpu: true, .. } | Self::Client { one_cpu: true, .. } = self {
            share_one_cpu()?;
        }
        match self {
            Self::Sink { address, .. } => become_server().and_then(|()| tcp::sink(address)),
            Self::Client { address, .. } => client(&address),
            Self::Site { address, certificate, key } => {
                become_server().and_then(|()| https::serve(address, &certificate, &key))
            }
            Self::Requests { host } => requests(&host),
            Self::Files { path } => time_each_request(|_, count| {
                for _ in 0..count {
                    std::fs::File::open(&path)?;
                }
                Ok(1)
            }),
            Self::Tools => agents::serve_tools(),
            Self::Calls { command } => agents::call_tools(&command),
            Self::Model { address } => become_server().and_then(|()| agents::serve_model(address)),
            Self::Tokens { host } => agents::time_tokens(&host),
            Self::Spin { milliseconds } => spin(Duration::from_millis(milliseconds)),
        }
    }
}

/// Pins this process to the first CPU that it may use. With client and server on one CPU, no cost can hide in
/// time spent waiting for the other end.
fn share_one_cpu() -> io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut one = CpuSet::new();
    if let Some(cpu) = (0..CpuSet::MAX_CPU).find(|cpu| allowed.is_set(*cpu)) {
        one.set(cpu);
    }
    Ok(sched_setaffinity(None, &one)?)
}

/// Starts a new session, and makes the process exit when its standard input ends.
fn become_server() -> io::Result<()> {
    // The scheduler's autogroups follow sessions. A server shares no session with a sandboxed client, so it
    // must not share one with the client that has no sandbox either.
    rustix::process::setsid()?;
    std::thread::spawn(|| std::process::exit(io::copy(&mut io::stdin(), &mut io::sink()).is_err().into()));
    Ok(())
}

/// Calls `work` with the word and the number on each line of input, and prints the nanoseconds that it took.
/// `work` returns the number of operations by which that time is divided.
fn time_each_request(mut work: impl FnMut(&str, u32) -> io::Result<u32>) -> io::Result<()> {
    println!("ready");
    for line in io::stdin().lines() {
        let line = line?;
        let (word, number) = line.split_once(' ').unwrap_or((&line, &line));
        let started = Instant::now();
        let shares = work(word, number.parse().unwrap_or_default())?;
        println!("{}", (started.elapsed() / shares).as_nanos());
    }
    Ok(())
}

fn client(address: &str) -> io::Result<()> {
    let mut chunk = vec![1; tcp::CHUNK];
    time_each_request(|word, number| {
        let chunks = (((number as usize) << 20) / tcp::CHUNK) as u16;
        match word {
            "up" => tcp::exchange(address, chunks, 0, &mut chunk)?,
            "down" => tcp::exchange(address, 0, chunks, &mut chunk)?,
            _ => {
                for _ in 0..number {
                    tcp::exchange(address, 0, 0, &mut chunk)?;
                }
            }
        }
        Ok(1)
    })
}

fn requests(host: &str) -> io::Result<()> {
    let mut client = https::Client::new(host)?;
    let mut crowd = Vec::new();
    let mut area = 0;
    // Leading zeros make the path differ from one request to the next.
    let path = |number: u32, size: u64| format!("/bytes/{}{size}", "0".repeat(number as usize % 16));
    let small = |client: &mut https::Client| {
        let started = Instant::now();
        let numbers = (0..REQUESTS).take_while(|each| *each == 0 || started.elapsed() < MAX_SERIES_TIME);
        numbers.map(|each| client.request(each, &path(each, 1024), 0).map(|()| 1)).sum::<io::Result<u32>>()
    };
    client.request(0, &path(0, 0), 0)?;
    time_each_request(|word, number| match word {
        "up" => client.request(0, &path(0, 0), u64::from(number) << 20).map(|()| 1),
        "down" => client.request(0, &path(0, u64::from(number) << 20), 0).map(|()| 1),
        "connect" => {
            for each in 0..number {
                client.request_on_new_connection(each, &path(each, 1024))?;
            }
            Ok(1)
        }
        "areas" => {
            for each in 0..REQUESTS {
                area = (area + 1) % number.max(1);
                client.request(each, &format!("/area{area}/bytes/1024"), 0)?;
            }
            Ok(REQUESTS)
        }
        "together" => std::thread::scope(|scope| {
            crowd.resize_with(number as usize, || client.with_new_connection());
            let running = Vec::from_iter(crowd.iter_mut().map(|client| scope.spawn(|| small(client))));
            running.into_iter().map(|one| one.join().unwrap_or(Err(io::ErrorKind::Other.into()))).sum()
        }),
        _ => small(&mut client),
    })
}

fn spin(length: Duration) -> io::Result<()> {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    // The CPUs are counted by affinity, since `available_parallelism` would count only what the limit leaves.
    let cpus = sched_getaffinity(None)?.count();
    let before = used();
    let started = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..cpus {
            scope.spawn(|| while started.elapsed() < length {});
        }
    });
    println!("{}", (used() - before).as_secs_f64() / started.elapsed().as_secs_f64());
    Ok(())
}
