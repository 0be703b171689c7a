defaults: [tafa]
