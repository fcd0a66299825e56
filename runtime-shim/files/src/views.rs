//! Keeps a running sandbox's view under each generation of its file rules.
//!
//! The earlier ones stay. The broker may still ask about a call that it decided before a reload, and what a
//! sandbox could once write may be its work ever after.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use crate::View;

/// Every view that has been in force in one run. Any thread may use it.
pub struct Views {
    launch: Arc<View>,
    /// The index of a view is the generation of its rules.
    all: RwLock<Vec<Arc<View>>>,
}

impl Views {
    pub fn new(launch: Arc<View>) -> Self {
        Self { all: RwLock::new(vec![Arc::clone(&launch)]), launch }
    }

    /// Returns the view of the launch, whose rules have the launch's origins.
    pub fn launch(&self) -> &View {
        &self.launch
    }

    pub fn current(&self) -> Arc<View> {
        Arc::clone(self.read().last().unwrap_or(&self.launch))
    }

    pub fn of_generation(&self, generation: usize) -> Option<Arc<View>> {
        self.read().get(generation).cloned()
    }

    pub fn all(&self) -> Vec<Arc<View>> {
        self.read().clone()
    }

    /// Makes `view` the current one. It takes the place of one of the same generation.
    pub fn put_in_force(&self, view: View) {
        let mut all = self.all.write().unwrap_or_else(PoisonError::into_inner);
        all.truncate(view.rules.generation);
        all.push(Arc::new(view));
    }

    fn read(&self) -> RwLockReadGuard<'_, Vec<Arc<View>>> {
        self.all.read().unwrap_or_else(PoisonError::into_inner)
    }
}
