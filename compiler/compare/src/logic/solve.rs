//! Tries a request, and takes on only the demands that it fails.
//!
//! So a hundred patterns that an ordinary name avoids cost a hundred matches, and never their combinations.

use super::{Atom, Budget, Exhausted, Formula, Model, Node, Part, values};

/// The ways that are left to meet one demand, and the state to try each from.
struct Choice {
    ways: Vec<Formula>,
    model: Model,
    literals: usize,
    chosen: usize,
    /// The demands are tried in turn, so that none waits behind the others for ever.
    turn: usize,
}

/// A request that meets `seed` and all of `demands`, if there is one.
pub fn solve(seed: &Formula, demands: &[Formula], budget: &mut Budget) -> Result<Option<Model>, Exhausted> {
    let (mut literals, mut chosen) = (Vec::new(), Vec::new());
    let mut open =
        vec![Choice { ways: vec![seed.clone()], model: Model::default(), literals: 0, chosen: 0, turn: 0 }];
    while let Some(choice) = open.last_mut() {
        budget.spend(10)?;
        let Some(way) = choice.ways.pop() else {
            open.pop();
            continue;
        };
        literals.truncate(choice.literals);
        chosen.truncate(choice.chosen);
        split(way, &mut literals, &mut chosen);
        let Some(model) = fit(choice.model.clone(), &literals, choice.literals, budget)? else { continue };

        let mut turn = choice.turn;
        let mut unmet = chosen.iter().rev().find(|one| !one.holds(&model, budget));
        for _ in 0..demands.len() {
            if unmet.is_none() {
                unmet = demands.get(turn % demands.len()).filter(|one| !one.holds(&model, budget));
                turn += 1;
            }
        }
        let Some(unmet) = unmet else { return Ok(Some(model)) };
        let ways = ways(unmet, &model, budget);
        open.push(Choice { ways, model, literals: literals.len(), chosen: chosen.len(), turn });
    }
    Ok(None)
}

/// Sorts what `formula` demands into atoms, and choices.
fn split(formula: Formula, literals: &mut Vec<Formula>, choices: &mut Vec<Formula>) {
    match &*formula.node {
        Node::Atom(..) => literals.push(formula),
        Node::All(each) if formula.positive => {
            each.iter().for_each(|one| split(one.clone(), literals, choices))
        }
        Node::All(_) => choices.push(formula),
    }
}

/// The last is to be tried first.
fn ways(unmet: &Formula, model: &Model, budget: &mut Budget) -> Vec<Formula> {
    match &*unmet.node {
        Node::Atom(..) => vec![unmet.clone()],
        Node::All(each) if unmet.positive => {
            let failing = each.iter().find(|one| !one.holds(model, budget));
            failing.map(|one| ways(one, model, budget)).unwrap_or_default()
        }
        Node::All(each) => each.iter().rev().map(|one| !one.clone()).collect(),
    }
}

/// Changes the parts of `model` that fail the literals from `first` on.
fn fit(
    mut model: Model,
    literals: &[Formula],
    first: usize,
    budget: &mut Budget,
) -> Result<Option<Model>, Exhausted> {
    for (part, atom, wanted) in literals.iter().skip(first).filter_map(literal) {
        if model.0.get(part).is_some_and(|value| atom.holds(Some(value)) == wanted) {
            continue;
        }
        budget.spend(literals.len())?;
        let on_part = literals.iter().filter_map(literal).filter(|(other, ..)| *other == part);
        let demands: Vec<_> = on_part.map(|(_, atom, wanted)| (atom, wanted)).collect();
        if demands.contains(&(atom, !wanted)) {
            return Ok(None);
        }
        let Some(value) = values::find(part, &demands, budget)? else { return Ok(None) };
        model.0.insert(part.clone(), value);
    }
    Ok(Some(model))
}

fn literal(formula: &Formula) -> Option<(&Part, &Atom, bool)> {
    if let Node::Atom(part, atom) = &*formula.node { Some((part, atom, formula.positive)) } else { None }
}
