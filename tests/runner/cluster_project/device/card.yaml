clock: logged.Card
