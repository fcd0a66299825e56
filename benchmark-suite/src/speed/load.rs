//! Work for the benchmarks, done by this program itself so that the work is as cheap as it can be.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use clap::Subcommand;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use super::{agents, https};

pub const STREAM_MIB: usize = 32;
pub const CONNECTIONS: usize = 200;
const REQUESTS: usize = 200;
const CHUNK: usize = 128 << 10;

#[derive(Subcommand)]
pub enum Load {
    /// Read as much as each connection announces, and answer, until the input ends
    Sink { address: SocketAddr },
    /// For each line of input, `stream` or `connect`, do that and print the nanoseconds
    Client { address: SocketAddr },
    /// Serve HTTPS until the input ends
    Site { address: SocketAddr, certificate: String, key: String },
    /// For each line of input, `small`, `up MIB` or `down MIB`, make such requests and print the nanoseconds for one
    Requests { host: String },
    /// Answer each MCP request on standard input
    Tools,
    /// For each line of input, call the tools of the server that this command starts, and print the nanoseconds for one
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
        match self {
            Self::Sink { address } => share_one_cpu().and_then(|()| sink(address)),
            Self::Client { address } => share_one_cpu().and_then(|()| client(address)),
            Self::Site { address, certificate, key } => {
                as_server().and_then(|()| https::serve(address, &certificate, &key))
            }
            Self::Requests { host } => requests(&host),
            Self::Tools => agents::tools(),
            Self::Calls { command } => agents::calls(&command),
            Self::Model { address } => as_server().and_then(|()| agents::model(address)),
            Self::Tokens { host } => agents::tokens(&host),
            Self::Spin { milliseconds } => spin(Duration::from_millis(milliseconds)),
        }
    }
}

/// With both ends on one CPU, no cost can hide in time spent waiting for the other end.
fn share_one_cpu() -> io::Result<()> {
    let (allowed, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    (0..CpuSet::MAX_CPU).find(|cpu| allowed.is_set(*cpu)).into_iter().for_each(|cpu| one.set(cpu));
    Ok(sched_setaffinity(None, &one)?)
}

fn as_server() -> io::Result<()> {
    // The scheduler groups by session. A server is in no client's, so it must not share one with the client that has no sandbox.
    rustix::process::setsid()?;
    std::thread::spawn(|| std::process::exit(io::copy(&mut io::stdin(), &mut io::sink()).is_err().into()));
    Ok(())
}

fn sink(address: SocketAddr) -> io::Result<()> {
    as_server()?;
    let (listener, mut buffer) = (TcpListener::bind(address)?, vec![0; CHUNK]);
    println!("ready");
    listener.incoming().try_for_each(|stream| {
        let (mut stream, mut chunks) = (stream?, [0; 2]);
        stream.read_exact(&mut chunks)?;
        (0..u16::from_le_bytes(chunks)).try_for_each(|_| stream.read_exact(&mut buffer))?;
        stream.write_all(b"done")
    })
}

fn client(address: SocketAddr) -> io::Result<()> {
    let chunk = vec![1; CHUNK];
    // The sink closes first. Otherwise our ports would run out, and finding one would be all that is measured.
    let send = |chunks: usize| {
        let mut stream = TcpStream::connect(address)?;
        stream.write_all(&(chunks as u16).to_le_bytes())?;
        (0..chunks).try_for_each(|_| stream.write_all(&chunk))?;
        (io::read_to_string(stream)? == "done")
            .then_some(())
            .ok_or(io::Error::from(io::ErrorKind::InvalidData))
    };
    println!("ready");
    for line in io::stdin().lines() {
        let started = Instant::now();
        match line?.as_str() {
            "stream" => send((STREAM_MIB << 20) / CHUNK),
            _ => (0..CONNECTIONS).try_for_each(|_| send(0)),
        }?;
        println!("{}", started.elapsed().as_nanos());
    }
    Ok(())
}

fn requests(host: &str) -> io::Result<()> {
    let mut client = https::Client::connect(host)?;
    println!("ready");
    for line in io::stdin().lines() {
        let (line, started) = (line?, Instant::now());
        let (count, up, down) =
            match line.split_once(' ').and_then(|(way, size)| Some((way, size.parse::<u64>().ok()? << 20))) {
                Some(("up", size)) => (1, size, 0),
                Some((_, size)) => (1, 0, size),
                None => (REQUESTS, 0, 1024),
            };
        (0..count).try_for_each(|number| client.request(number, up, down))?;
        println!("{}", started.elapsed().as_nanos() / count as u128);
    }
    Ok(())
}

fn spin(length: Duration) -> io::Result<()> {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    // By affinity: the standard library would count only what the limit leaves.
    let (cpus, before, started) = (sched_getaffinity(None)?.count(), used(), Instant::now());
    std::thread::scope(|scope| {
        (0..cpus).for_each(|_| drop(scope.spawn(|| while started.elapsed() < length {})))
    });
    println!("{}", (used() - before).as_secs_f64() / started.elapsed().as_secs_f64());
    Ok(())
}
