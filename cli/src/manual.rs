//! Generates shell completions and manual pages from a program's own clap definition.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Command, Subcommand};
use clap_complete::Shell;

// The subcommands that every program has.
#[derive(Subcommand)]
pub enum Manual {
    /// Print a shell's completion script
    Completions { shell: Shell },
    /// Print the manual page, or write one for each command
    Man {
        #[arg(short, long, value_name = "DIR")]
        output: Option<PathBuf>,
    },
}

impl Manual {
    /// Prints the script or the page for `program`, or writes its pages to a directory. A failure to write to
    /// standard output is ignored.
    pub fn write(&self, mut program: Command) -> io::Result<()> {
        let mut text = Vec::new();
        let name = program.get_name().to_owned();
        match self {
            Self::Completions { shell } => clap_complete::generate(*shell, &mut program, name, &mut text),
            Self::Man { output: None } => clap_mangen::Man::new(program).render(&mut text)?,
            Self::Man { output: Some(directory) } => {
                let written = std::fs::create_dir_all(directory)
                    .and_then(|()| clap_mangen::generate_to(program, directory));
                written.map_err(|error| {
                    io::Error::other(format!("cannot write to {}: {error}", directory.display()))
                })?;
            }
        }
        let _ = io::stdout().write_all(&text);
        Ok(())
    }
}
