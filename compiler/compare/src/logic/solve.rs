//! Searches, with backtracking, for a request that satisfies a set of formulas.
//!
//! It tries a request, and takes on only the demands that the request fails. So a hundred patterns that an
//! ordinary name avoids cost a hundred matches, and never their combinations.

use super::{Assignment, Atom, Budget, BudgetExhausted, Formula, Node, RequestPart, Value, all, values};

/// Trying one alternative costs this many steps of the budget.
const ALTERNATIVE_COST: usize = 10;

/// The alternatives that are left to meet one demand, and the state to try each from.
struct ChoicePoint {
    alternatives: Vec<Formula>,
    assignment: Assignment,
    /// On backtracking, the stacks of literals and of chosen disjunctions are cut to these lengths.
    literals: usize,
    chosen: usize,
    /// The demands are tried in turn, so that none waits behind the others for ever.
    next_demand: usize,
}

/// Returns a request that meets `seed` and all of `demands`, if there is one.
pub fn solve(
    seed: &Formula,
    demands: &[Formula],
    budget: &mut Budget,
) -> Result<Option<Assignment>, BudgetExhausted> {
    let mut literals = Vec::new();
    let mut chosen = Vec::new();
    let mut choice_points = vec![ChoicePoint {
        alternatives: vec![seed.clone()],
        assignment: Assignment::default(),
        literals: 0,
        chosen: 0,
        next_demand: 0,
    }];
    while let Some(choice) = choice_points.last_mut() {
        budget.spend(ALTERNATIVE_COST)?;
        let Some(alternative) = choice.alternatives.pop() else {
            choice_points.pop();
            continue;
        };
        literals.truncate(choice.literals);
        chosen.truncate(choice.chosen);
        split_conjunction(alternative, &mut literals, &mut chosen);
        let Some(assignment) = repair(choice.assignment.clone(), &literals, choice.literals, budget)? else {
            continue;
        };

        let mut next_demand = choice.next_demand;
        let mut unmet = chosen.iter().rev().find(|one| !one.holds(&assignment, budget));
        for _ in 0..demands.len() {
            if unmet.is_none() {
                unmet =
                    demands.get(next_demand % demands.len()).filter(|one| !one.holds(&assignment, budget));
                next_demand += 1;
            }
        }
        let Some(unmet) = unmet else { return Ok(Some(assignment)) };
        let alternatives = alternatives_for(unmet, &assignment, budget);
        choice_points.push(ChoicePoint {
            alternatives,
            assignment,
            literals: literals.len(),
            chosen: chosen.len(),
            next_demand,
        });
    }
    Ok(None)
}

/// Sorts what `formula` demands into literals, which are atoms or their negations, and choices.
fn split_conjunction(formula: Formula, literals: &mut Vec<Formula>, choices: &mut Vec<Formula>) {
    match &*formula.node {
        Node::Atom(..) => literals.push(formula),
        Node::All(each) if formula.positive => {
            for one in each {
                split_conjunction(one.clone(), literals, choices);
            }
        }
        Node::All(_) => choices.push(formula),
    }
}

/// Returns the ways to make progress on a formula that `assignment` fails. The last is to be tried first.
fn alternatives_for(unmet: &Formula, assignment: &Assignment, budget: &mut Budget) -> Vec<Formula> {
    match &*unmet.node {
        Node::Atom(..) => vec![unmet.clone()],
        Node::All(each) if unmet.positive => {
            let failing = each.iter().find(|one| !one.holds(assignment, budget));
            failing.map(|one| alternatives_for(one, assignment, budget)).unwrap_or_default()
        }
        Node::All(each) => each.iter().rev().map(|one| !one.clone()).collect(),
    }
}

/// Changes the parts of `assignment` that fail the literals from `first` on. Returns `None` if the literals
/// on some part contradict each other.
fn repair(
    mut assignment: Assignment,
    literals: &[Formula],
    first: usize,
    budget: &mut Budget,
) -> Result<Option<Assignment>, BudgetExhausted> {
    for (part, atom, wanted) in literals.iter().skip(first).filter_map(literal) {
        if assignment.0.get(part).is_some_and(|value| atom.holds(Some(value)) == wanted) {
            continue;
        }
        budget.spend(literals.len())?;
        let on_part = literals.iter().filter_map(literal).filter(|(other, ..)| *other == part);
        let demands: Vec<_> = on_part.map(|(_, atom, wanted)| (atom, wanted)).collect();
        if demands.contains(&(atom, !wanted)) {
            return Ok(None);
        }
        let found = match atom {
            Atom::Every(_) => find_list(&demands, budget)?,
            _ => values::find(part, &demands, budget)?,
        };
        let Some(value) = found else { return Ok(None) };
        assignment.0.insert(part.clone(), value);
    }
    Ok(Some(assignment))
}

/// Returns a list for which each [`Atom::Every`] gives the result beside it, if there is one. All its entries
/// meet the formulas that must hold, and each formula that must not is failed by an entry.
fn find_list(demands: &[(&Atom, bool)], budget: &mut Budget) -> Result<Option<Value>, BudgetExhausted> {
    let formulas = |holding| {
        demands.iter().filter_map(move |(atom, wanted)| match atom {
            Atom::Every(formula) if *wanted == holding => Some(formula.clone()),
            _ => None,
        })
    };
    if formulas(true).next().is_none() {
        return Ok(Some(Value::List([].into())));
    }
    let of_each = all(formulas(true));
    let mut entries = Vec::new();
    for of_some in formulas(false).map(|formula| !formula).chain([all([])]) {
        if !entries.iter().any(|entry| of_some.holds(entry, budget)) {
            let Some(entry) = solve(&all([of_each.clone(), of_some]), &[], budget)? else { return Ok(None) };
            entries.push(entry);
        }
    }
    Ok(Some(Value::List(entries.into())))
}

fn literal(formula: &Formula) -> Option<(&RequestPart, &Atom, bool)> {
    if let Node::Atom(part, atom) = &*formula.node { Some((part, atom, formula.positive)) } else { None }
}
