_target_: tests.support.faulty.FaultySettings
name: Faulty
