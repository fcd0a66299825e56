//! Work for the benchmarks, done by this program itself so that the work is as cheap as it can be.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use clap::Subcommand;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

pub const STREAM_MIB: usize = 32;
pub const CONNECTIONS: usize = 200;
const CHUNK: usize = 128 << 10;

#[derive(Subcommand)]
pub enum Load {
    /// Read as much as each connection announces, and answer, until the input ends
    Sink { address: SocketAddr },
    /// For each line of input, `stream` or `connect`, do that and print the nanoseconds
    Client { address: SocketAddr },
    /// Keep every CPU busy, and print how many were got
    Spin { milliseconds: u64 },
}

impl Load {
    pub fn run(self) -> io::Result<()> {
        match self {
            Self::Sink { address } => share_one_cpu().and_then(|()| sink(address)),
            Self::Client { address } => share_one_cpu().and_then(|()| client(address)),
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

fn sink(address: SocketAddr) -> io::Result<()> {
    // The scheduler groups by session. A server is in no client's, so it must not share one with the client that has no sandbox.
    rustix::process::setsid()?;
    std::thread::spawn(|| std::process::exit(io::copy(&mut io::stdin(), &mut io::sink()).is_err().into()));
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
