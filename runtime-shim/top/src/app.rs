//! Holds what `top` knows, and decides what each key does. It reads no clock and no socket.
//!
//! A sandbox chooses when its requests come and go, so it could try to put one under the user's finger. The
//! selection therefore names an item and not a row, does not move on when its item goes unanswered, and takes
//! no answer until it has been on the screen for `SETTLING_TIME`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use aee_control::{Reply, Request, STATUS_TIMEOUT, Status};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::item::{Answer, Item, ItemKey, ItemKind};

const SETTLING_TIME: Duration = Duration::from_millis(500);

/// What a key asks of the main loop.
pub enum Action {
    Quit,
    Send(ItemKey, Box<Request>),
}

#[derive(Default)]
pub struct App {
    sandboxes: BTreeMap<String, KnownSandbox>,
    selection: Option<Selection>,
    /// The selected item went unanswered, so the next one is for the user to choose.
    has_lost_selection: bool,
    /// The items whose answers have had no reply yet.
    pending: Vec<ItemKey>,
    pub notice: Option<Notice>,
    pub viewport: Viewport,
}

struct KnownSandbox {
    /// This is `None` until the sandbox has answered or counts as silent.
    status: Option<Status>,
    heard_at: Instant,
}

struct Selection {
    key: ItemKey,
    /// Since when the item has been on the screen with no answer key pressed. It is `None` until it is drawn.
    settling_since: Option<Instant>,
    is_answered: bool,
}

/// The latest reply, or why a key did nothing.
pub struct Notice {
    pub text: String,
    pub is_error: bool,
}

/// What the last drawing had room for, and how far it is scrolled.
#[derive(Default)]
pub struct Viewport {
    /// The start of the selected request and all of its statement were on the screen.
    pub shows_selection: bool,
    pub list_offset: usize,
    pub detail_offset: usize,
    pub detail_height: usize,
}

impl App {
    /// Notes that a sandbox has a socket, so that it is shown even if it never answers.
    pub fn found(&mut self, name: String, now: Instant) {
        self.sandboxes.entry(name).or_insert(KnownSandbox { status: None, heard_at: now });
    }

    /// Takes a sandbox's new status, or `None` if it has ended.
    pub fn update(&mut self, name: String, status: Option<Status>, now: Instant) {
        match status {
            Some(_) => self.sandboxes.insert(name, KnownSandbox { status, heard_at: now }),
            None => self.sandboxes.remove(&name),
        };
        self.follow_selection();
    }

    /// Forgets the status of each sandbox that has stopped answering, as its requests cannot be answered.
    pub fn mark_silent(&mut self, now: Instant) {
        for (name, known) in &mut self.sandboxes {
            if now.duration_since(known.heard_at) > STATUS_TIMEOUT {
                known.status = Some(Status { name: name.clone(), ..Status::default() });
            }
        }
        self.follow_selection();
    }

    /// Notes that the screen has been drawn, which starts or resets the selection's settling time.
    pub fn drawn(&mut self, now: Instant) {
        if let Some(Selection { settling_since, .. }) = &mut self.selection {
            *settling_since = settling_since.or(Some(now)).filter(|_| self.viewport.shows_selection);
        }
    }

    pub fn replied(&mut self, key: &ItemKey, reply: &Reply) {
        self.pending.retain(|pending| pending != key);
        if let Some(selection) = self.selection.as_mut().filter(|selection| selection.key == *key) {
            selection.is_answered = reply.ok;
        }
        let said = reply.error.as_deref().or(reply.message.as_deref());
        let said = said.unwrap_or(if reply.ok { "done" } else { "refused" });
        let text = format!("{}: {said}\n{}", key.sandbox, reply.diagnostics);
        self.notice = Some(Notice { text, is_error: !reply.ok });
    }

    pub fn has_sandboxes(&self) -> bool {
        !self.sandboxes.is_empty()
    }

    /// Returns the sandboxes, then the waiting requests and then the denials, so that one sandbox's denials
    /// cannot push another's request down.
    pub fn items(&self) -> Vec<Item<'_>> {
        let statuses = self.sandboxes.values().filter_map(|known| known.status.as_ref());
        let mut items = Vec::from_iter(statuses.flat_map(Item::all_of));
        items.sort_by_key(|item| match item.kind {
            ItemKind::Sandbox => 0,
            ItemKind::Waiting(_) => 1,
            ItemKind::Denial(_) => 2,
        });
        items
    }

    /// Returns the selected item, with its position in `items`.
    pub fn selected(&self) -> Option<(usize, Item<'_>)> {
        let key = &self.selection.as_ref()?.key;
        self.items().into_iter().enumerate().find(|(_, item)| item.key() == *key)
    }

    /// Handles a key that was pressed at the time `at`.
    pub fn press(&mut self, key: KeyEvent, at: Instant) -> Option<Action> {
        let Viewport { detail_offset, detail_height, .. } = &mut self.viewport;
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Some(Action::Quit),
            _ if !key.modifiers.is_empty() => {}
            KeyCode::Char('q') => return Some(Action::Quit),
            KeyCode::Up | KeyCode::Char('k') => self.move_selection(-1),
            KeyCode::Down | KeyCode::Char('j') => self.move_selection(1),
            KeyCode::PageUp => *detail_offset = detail_offset.saturating_sub(*detail_height),
            KeyCode::PageDown => *detail_offset += *detail_height,
            KeyCode::Char(letter) => {
                return self.answer(Answer::ALL.into_iter().find(|answer| answer.key() == letter)?, at);
            }
            _ => {}
        }
        None
    }

    fn answer(&mut self, answer: Answer, at: Instant) -> Option<Action> {
        let request = self.selected().and_then(|(_, item)| item.request(answer));
        let Some(selection) = &mut self.selection else {
            return self.refuse("Nothing is selected. Choose a request with the arrows.");
        };
        let has_settled = selection.settling_since.is_some_and(|since| at >= since + SETTLING_TIME);
        // Each press starts the time again, so a key that is held down answers one request at most.
        selection.settling_since = selection.settling_since.map(|since| since.max(at));
        let Some(request) = request else {
            return self.refuse(&format!("`{}` does not apply to what is selected.", answer.key()));
        };
        if self.pending.contains(&selection.key) {
            return self.refuse("This has been answered, and the reply has not come yet.");
        } else if !self.viewport.shows_selection {
            return self.refuse("Not sent: the window is too small to show what this answers.");
        } else if !has_settled {
            return self.refuse("Not sent: the selection is new. Read it, and then press the key again.");
        }
        selection.is_answered = true;
        let key = selection.key.clone();
        self.pending.push(key.clone());
        self.notice =
            Some(Notice { text: format!("{}: waiting for the reply", key.sandbox), is_error: false });
        Some(Action::Send(key, Box::new(request)))
    }

    fn refuse(&mut self, why: &str) -> Option<Action> {
        self.notice = Some(Notice { text: why.to_owned(), is_error: true });
        None
    }

    /// Moves by `step` items. With nothing selected, it starts at the first waiting request.
    fn move_selection(&mut self, step: isize) {
        let items = self.items();
        let position = match self.selected() {
            Some((position, _)) => position.checked_add_signed(step),
            None => items.iter().position(Item::is_waiting).or(Some(0)),
        };
        if let Some(key) = position.and_then(|position| items.get(position)).map(Item::key) {
            self.select(key);
            self.notice = None;
        }
    }

    fn select(&mut self, key: ItemKey) {
        self.selection = Some(Selection { key, settling_since: None, is_answered: false });
        self.has_lost_selection = false;
        self.viewport.detail_offset = 0;
    }

    /// Drops a selection whose item is gone, and selects the first waiting request if that is safe.
    fn follow_selection(&mut self) {
        if self.selected().is_none()
            && let Some(gone) = self.selection.take()
            && !gone.is_answered
        {
            self.has_lost_selection = true;
            if !self.notice.as_ref().is_some_and(|notice| notice.is_error) {
                self.notice = Some(Notice { text: "What was selected is gone.".to_owned(), is_error: false });
            }
        }
        if self.selection.is_none()
            && !self.has_lost_selection
            && let Some(key) = self.items().into_iter().find(Item::is_waiting).map(|item| item.key())
        {
            self.select(key);
        }
    }
}
