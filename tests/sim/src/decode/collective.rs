//! Instructions in which the lanes of a warp exchange values.

use super::instruction::{Decoder, unsupported};
use crate::error::Result;
use crate::machine::program::{Action, Collective, Meeting, Offer, Receive};
use crate::machine::registers::{
    ALL, Mask, Register, WARP, each_lane, first_lane, has_lane, lanes_of, mask_where,
};
use crate::ptx::Type;

/// What a shuffle reads from a lane that takes no part. A device's value is undefined, and a
/// program may drop it; this one is NaN as a float, so that using it shows.
const UNDEFINED: u32 = 0x7fff_dead;

impl Decoder<'_, '_, '_> {
    pub fn collective(&mut self) -> Result<Action> {
        self.require(&["sync"])?;
        let members = self.source(self.operands.len().saturating_sub(1), Type::U32)?;
        let exchange = match self.name {
            "shfl" => Some(self.shuffle()?),
            "vote" => Some(self.vote()?),
            "match" => Some(self.find_matches()?),
            "redux" => Some(self.reduce()?),
            _ => None,
        };
        Ok(Action::Collective(Box::new(Collective {
            opcode: self.opcode.into(),
            members,
            exchange,
        })))
    }

    pub fn active_mask(&mut self) -> Result {
        let element = self.element()?;
        let target = self.target(element)?;
        self.step(move |registers, mask| registers.set(target, mask, [mask; WARP]));
        Ok(())
    }

    fn offer(&mut self) -> Result<(Offer, Type)> {
        let element = self.element()?;
        Ok((Offer::Value(self.source(1, element)?, element), element))
    }

    /// The targets in `d|p`, where `p` is optional.
    fn value_and_predicate(&mut self) -> Result<(Register, Option<Register>)> {
        let targets = self.items(0)?;
        let value = self.named_register(targets.first().ok_or_else(unsupported)?, Type::U32)?.0;
        let predicate = targets.get(1).map(|target| self.named_register(target, Type::Predicate));
        Ok((value, predicate.transpose()?.map(|(register, _)| register)))
    }

    fn shuffle(&mut self) -> Result<(Offer, Receive)> {
        let receive = match self.require(&["up", "down", "bfly", "idx"])? {
            "up" => self.shuffle_by::<true>(|lane, step, _| lane - step),
            "down" => self.shuffle_by::<false>(|lane, step, _| lane + step),
            "bfly" => self.shuffle_by::<false>(|lane, step, _| lane ^ step),
            _ => self.shuffle_by::<false>(|lane, step, segment| lane & segment | step & !segment),
        }?;
        Ok((self.offer()?.0, receive))
    }

    fn shuffle_by<const UP: bool>(
        &mut self,
        source_lane: impl Fn(i32, i32, i32) -> i32 + Send + Sync + 'static,
    ) -> Result<Receive> {
        let (target, predicate) = self.value_and_predicate()?;
        let (steps, controls) = (self.source(2, Type::U32)?, self.source(3, Type::U32)?);
        Ok(Box::new(move |registers, mask, meeting| {
            let (steps, controls) = (registers.get::<i32>(steps), registers.get::<i32>(controls));
            // -1 stands for a source outside the lane's segment of the warp.
            let sources = each_lane(|lane| {
                let (segment, clamp) = (controls[lane] >> 8 & 31, controls[lane] & 31);
                let bound = lane as i32 & segment | clamp & !segment;
                let source = source_lane(lane as i32, steps[lane] & 31, segment);
                if (UP && source >= bound) || (!UP && source <= bound) { source } else { -1 }
            });
            let offered = each_lane(|lane| {
                if has_lane(meeting.lanes, lane) { meeting.values[lane] as u32 } else { UNDEFINED }
            });
            let resolved =
                each_lane(|lane| if sources[lane] < 0 { lane as i32 } else { sources[lane] });
            registers.set_row(
                target,
                mask,
                each_lane(|lane| offered[resolved[lane] as usize % WARP]),
            );
            if let Some(predicate) = predicate {
                registers.set_predicate(predicate, mask, mask_where(|lane| sources[lane] >= 0));
            }
        }))
    }

    fn vote(&mut self) -> Result<(Offer, Receive)> {
        let (mode, element) = (self.require(&["ballot", "all", "any", "uni"])?, self.element()?);
        let (target, offer) =
            (self.target(element)?, Offer::Condition(self.condition(self.operand(1)?)?));
        let ballot =
            |meeting: &Meeting| meeting.lanes & mask_where(|lane| meeting.values[lane] != 0);
        let passes: fn(Mask, Mask) -> bool = match mode {
            "all" => |votes, lanes| votes == lanes,
            "any" => |votes, _| votes != 0,
            "uni" => |votes, lanes| votes == 0 || votes == lanes,
            _ => {
                return Ok((
                    offer,
                    Box::new(move |registers, mask, meeting| {
                        registers.set(target, mask, [ballot(meeting); WARP]);
                    }),
                ));
            }
        };
        Ok((
            offer,
            Box::new(move |registers, mask, meeting| {
                registers.set_predicate(
                    target,
                    mask,
                    if passes(ballot(meeting), meeting.lanes) { ALL } else { 0 },
                );
            }),
        ))
    }

    fn find_matches(&mut self) -> Result<(Offer, Receive)> {
        let wants_all = self.require(&["any", "all"])? == "all";
        let (target, predicate) = self.value_and_predicate()?;
        Ok((
            self.offer()?.0,
            Box::new(move |registers, mask, Meeting { lanes, values }| {
                let matches =
                    each_lane(|own| lanes & mask_where(|other| values[other] == values[own]));
                let all_match = matches[first_lane(*lanes)] == *lanes;
                registers.set(
                    target,
                    mask,
                    if wants_all && !all_match { [0; WARP] } else { matches },
                );
                if let Some(predicate) = predicate {
                    registers.set_predicate(predicate, mask, if all_match { ALL } else { 0 });
                }
            }),
        ))
    }

    fn reduce(&mut self) -> Result<(Offer, Receive)> {
        let combine: fn(i128, i128) -> i128 =
            match self.require(&["add", "min", "max", "and", "or", "xor"])? {
                "add" => |a, b| a + b,
                "min" => i128::min,
                "max" => i128::max,
                "and" => |a, b| a & b,
                "or" => |a, b| a | b,
                _ => |a, b| a ^ b,
            };
        let (offer, element @ (Type::U32 | Type::S32)) = self.offer()? else {
            return Err(unsupported());
        };
        let target = self.target(element)?;
        Ok((
            offer,
            Box::new(move |registers, mask, meeting| {
                let values =
                    lanes_of(meeting.lanes).map(|lane| element.integer(meeting.values[lane]));
                registers.set(target, mask, [values.reduce(combine).unwrap_or(0) as u32; WARP]);
            }),
        ))
    }
}
